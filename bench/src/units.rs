//! Units and rounding of reported values.

pub(crate) const MIB: f64 = (1 << 20) as f64;
pub(crate) const GIB: f64 = (1 << 30) as f64;

pub(crate) fn round_to_decimals(value: f64, decimal_count: i32) -> f64 {
    let scale = 10_f64.powi(decimal_count);
    (value * scale).round() / scale
}
