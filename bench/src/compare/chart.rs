//! Draws the main ratios as an SVG bar chart with a logarithmic scale.

use super::row::Row;

const WIDTH: f64 = 860.0;
/// The x coordinate of a ratio of one, where the bars start.
const LEFT: f64 = 330.0;
const RIGHT_MARGIN: f64 = 70.0;
const TOP: f64 = 56.0;
const ROW_HEIGHT: f64 = 24.0;
const GRID_RATIOS: [f64; 6] = [1.0, 2.0, 5.0, 10.0, 20.0, 50.0];

pub(super) fn draw_chart(rows: &[Row]) -> String {
    let rows: Vec<_> = rows.iter().filter(|row| row.is_charted).collect();
    let max_ratio = rows.iter().map(|row| row.ratio()).fold(10.0, f64::max);
    let to_x = |ratio: f64| LEFT + (WIDTH - LEFT - RIGHT_MARGIN) * ratio.max(1.0).ln() / max_ratio.ln();
    let bottom = TOP + ROW_HEIGHT * rows.len() as f64;
    let mut lines = vec![
        format!(r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {}""#, bottom + 32.0),
        r##" font-family="sans-serif" font-size="13" fill="#1f2328">"##.to_owned(),
        r##"<rect width="100%" height="100%" fill="#fff"/>"##.to_owned(),
        r#"<text x="16" y="24" font-size="16" font-weight="bold">Times better than tuned Spark</text>"#
            .to_owned(),
        r#"<text x="16" y="43">Ratios of medians, on a logarithmic scale</text>"#.to_owned(),
    ];
    for ratio in GRID_RATIOS.into_iter().filter(|&ratio| ratio <= max_ratio) {
        let x = to_x(ratio);
        lines.push(format!(r##"<path d="M{x:.1} {TOP}V{bottom}" stroke="#d8dee4"/>"##));
        lines.push(format!(r#"<text x="{x:.1}" y="{}" text-anchor="middle">{ratio}x</text>"#, bottom + 18.0));
    }
    for (index, row) in rows.iter().enumerate() {
        let top = TOP + ROW_HEIGHT * index as f64;
        let text_y = top + 16.0;
        let ratio = row.ratio();
        let bar_x = to_x(ratio);
        let label = row.label.replace('`', "");
        lines.extend([
            format!(r#"<text x="{}" y="{text_y}" text-anchor="end">{label}</text>"#, LEFT - 10.0),
            format!(r##"<path d="M{LEFT} {}H{bar_x:.1}" stroke="#2a9d6f" stroke-width="16"/>"##, top + 12.0),
            format!(r#"<text x="{:.1}" y="{text_y}">{ratio:.1}x</text>"#, bar_x + 8.0),
        ]);
    }
    lines.join("\n") + "\n</svg>\n"
}
