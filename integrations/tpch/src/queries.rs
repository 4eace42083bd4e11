//! The 22 queries, from the `tpchgen` crate's templates and the specification's validation parameters.

use anyhow::{Context, Result};

pub(crate) const QUERY_COUNT: u8 = 22;

/// Returns the text of the query with the one-based `number`.
pub(crate) fn format_query(number: u8, scale: f64) -> Result<String> {
    let template = tpchgen::q_and_a::queries::query(number.into()).context("there is no such query")?;
    let mut query = match number {
        // DataFusion does not parse an interval's precision.
        1 => template.replace("day (3)", "day"),
        15 => inline_revenue_view(template)?,
        _ => template.to_owned(),
    };
    // In reverse, because `:1` is a prefix of `:10`.
    for (index, value) in list_parameters(number, scale).iter().enumerate().rev() {
        query = query.replace(&format!(":{}", index + 1), value);
    }
    Ok(format!("{}{}", query.trim_end().trim_end_matches(';'), get_suffix(number)))
}

/// Converts query 15's three statements to one, with its view as a common table expression.
fn inline_revenue_view(template: &str) -> Result<String> {
    let template = template.replace("revenue:s", "revenue");
    let mut statements = template.split(';');
    let view = statements.next().and_then(|statement| statement.trim().strip_prefix("create view "));
    let (signature, definition) =
        view.and_then(|view| view.split_once(" as")).context("query 15 has no view")?;
    let select = statements.next().context("query 15 has no select statement")?;
    Ok(format!("with {signature} as ({definition}) {select}"))
}

fn list_parameters(number: u8, scale: f64) -> Vec<String> {
    let parameters: &[&str] = match number {
        1 => &["90"],
        2 => &["15", "BRASS", "EUROPE"],
        3 => &["BUILDING", "1995-03-15"],
        4 => &["1993-07-01"],
        5 => &["ASIA", "1994-01-01"],
        6 => &["1994-01-01", "0.06", "24"],
        7 => &["FRANCE", "GERMANY"],
        8 => &["BRAZIL", "AMERICA", "ECONOMY ANODIZED STEEL"],
        9 => &["green"],
        10 => &["1993-10-01"],
        11 => &["GERMANY", &format!("{:.10}", 0.0001 / scale)],
        12 => &["MAIL", "SHIP", "1994-01-01"],
        13 => &["special", "requests"],
        14 => &["1995-09-01"],
        15 => &["1996-01-01"],
        16 => &["Brand#45", "MEDIUM POLISHED", "49", "14", "23", "45", "19", "3", "36", "9"],
        17 => &["Brand#23", "MED BOX"],
        18 => &["300"],
        19 => &["Brand#12", "Brand#23", "Brand#34", "1", "10", "20"],
        20 => &["forest", "1994-01-01", "CANADA"],
        21 => &["SAUDI ARABIA"],
        _ => &["13", "31", "23", "29", "30", "18", "17"],
    };
    parameters.iter().map(|&value| value.to_owned()).collect()
}

/// Returns the specification's row limit. Where its order allows ties, a unique sort key comes first, so that
/// results can be compared row by row.
fn get_suffix(number: u8) -> &'static str {
    match number {
        2 | 21 => " limit 100",
        3 => ", l_orderkey limit 10",
        10 => ", c_custkey limit 20",
        11 => ", ps_partkey",
        18 => ", o_orderkey limit 100",
        _ => "",
    }
}
