//! The table of results.

use std::fmt;

use anyhow::Result;

use crate::programs::Report;

const HEADER: &str = "| Work | Unit | Spark, or the limit | croupier | Ratio | Target | Holds |\n\
                      | --- | --- | ---: | ---: | ---: | --- | --- |";

/// The values of several rounds, sorted. Never empty. Infinity stands for a request that timed out.
#[derive(Clone)]
pub(super) struct Sample(Vec<f64>);

impl Sample {
    pub(super) fn new(mut values: Vec<f64>) -> Self {
        values.sort_by(f64::total_cmp);
        Self(values)
    }

    /// The values of `field` in `reports`.
    pub(super) fn collect(reports: &[Report], field: &str) -> Result<Self> {
        reports.iter().map(|report| report.get_number(field)).collect::<Result<_>>().map(Self::new)
    }

    pub(super) fn median(&self) -> f64 {
        self.0[(self.0.len() - 1) / 2].midpoint(self.0[self.0.len() / 2])
    }

    /// Half the range, as a fraction of the median.
    fn relative_spread(&self) -> f64 {
        (self.0[self.0.len() - 1] - self.0[0]) / 2.0 / self.median()
    }
}

impl From<f64> for Sample {
    fn from(value: f64) -> Self {
        Self(vec![value])
    }
}

impl fmt::Display for Sample {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let median = self.median();
        if median.is_infinite() {
            return formatter.write_str("timed out");
        }
        let decimal_count = (2.0 - median.log10().floor()).clamp(0.0, 4.0) as usize;
        write!(formatter, "{median:.decimal_count$}")?;
        if self.0.len() > 1 {
            write!(formatter, " ±{:.0}%", 100.0 * self.relative_spread())?;
        }
        Ok(())
    }
}

/// The requirement on croupier's value.
#[derive(Clone, Copy)]
pub(super) enum Target {
    /// The rate is at least this multiple of Spark's.
    RateMultiple(f64),
    /// Spark's time or cost is at least this multiple of croupier's.
    CostReduction(f64),
    /// The rate is at least this fraction of the limit's rate.
    FractionOfLimitRate(f64),
    /// The limit's time is at least this fraction of croupier's time.
    FractionOfLimitTime(f64),
    /// The size is at most this multiple of Spark's.
    MaxSizeMultiple(f64),
    /// The value is at most this, whatever Spark's is.
    Maximum(f64),
}

pub(super) struct Row {
    pub(super) label: String,
    pub(super) unit: &'static str,
    /// Spark's values or the limit's. `None` only with [`Target::Maximum`].
    pub(super) baseline: Option<Sample>,
    pub(super) croupier: Sample,
    pub(super) target: Target,
    pub(super) is_charted: bool,
}

impl Row {
    /// The ratio of the medians, in the direction that `target` states. Not finite after a timeout or without a
    /// baseline.
    pub(super) fn ratio(&self) -> f64 {
        let croupier = self.croupier.median();
        let baseline = self.baseline.as_ref().map_or(f64::NAN, Sample::median);
        match self.target {
            Target::RateMultiple(_) | Target::FractionOfLimitRate(_) | Target::MaxSizeMultiple(_) => {
                croupier / baseline
            }
            _ => baseline / croupier,
        }
    }

    pub(super) fn meets_target(&self) -> bool {
        match self.target {
            Target::Maximum(maximum) => self.croupier.median() <= maximum,
            Target::MaxSizeMultiple(maximum) => self.ratio() <= maximum,
            Target::RateMultiple(minimum)
            | Target::CostReduction(minimum)
            | Target::FractionOfLimitRate(minimum)
            | Target::FractionOfLimitTime(minimum) => self.ratio() >= minimum,
        }
    }

    /// Returns the cells of the columns "Ratio" and "Target".
    fn format_ratio_and_target(&self) -> String {
        let ratio = self.ratio();
        let unit = self.unit;
        match self.target {
            Target::RateMultiple(minimum) | Target::CostReduction(minimum) => {
                format!("{ratio:.2}x | {minimum}x")
            }
            Target::FractionOfLimitRate(minimum) | Target::FractionOfLimitTime(minimum) => {
                format!("{:.0}% | {:.0}%", 100.0 * ratio, 100.0 * minimum)
            }
            Target::MaxSizeMultiple(maximum) => format!("{ratio:.2} | at most {maximum}"),
            Target::Maximum(maximum) if ratio.is_normal() => format!("{ratio:.2}x | {maximum} {unit}"),
            Target::Maximum(maximum) => format!("| {maximum} {unit}"),
        }
    }
}

impl fmt::Display for Row {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { label, unit, croupier, .. } = self;
        let baseline = self.baseline.as_ref().map_or_else(|| "not run".to_owned(), Sample::to_string);
        let ratio_and_target = self.format_ratio_and_target();
        let result = if self.meets_target() { "yes" } else { "**no**" };
        write!(formatter, "| {label} | {unit} | {baseline} | {croupier} | {ratio_and_target} | {result} |")
    }
}

/// A Markdown table on standard output. Each row is printed as soon as it is measured.
pub(super) struct Table(Vec<Row>);

impl Table {
    pub(super) fn print_header() -> Self {
        println!("{HEADER}");
        Self(Vec::new())
    }

    pub(super) fn print_row(&mut self, row: Row) {
        println!("{row}");
        self.0.push(row);
    }

    pub(super) fn rows(&self) -> &[Row] {
        &self.0
    }
}
