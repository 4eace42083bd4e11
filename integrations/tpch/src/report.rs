//! The table and the JSON line.

use std::time::Duration;

/// One run of one query on one cluster.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sample {
    pub(crate) elapsed: Duration,
    /// Summed over the executors.
    pub(crate) shuffle_time: Duration,
}

#[derive(Debug)]
pub(crate) struct QueryReport {
    pub(crate) number: u8,
    pub(crate) row_count: usize,
    /// Whether every run on both clusters returned the same rows in the same order.
    pub(crate) is_match: bool,
    /// Stock Ballista's, then croupier's.
    pub(crate) samples: [Vec<Sample>; 2],
}

/// Medians in seconds: stock Ballista's, then croupier's.
#[derive(Clone, Copy, Default)]
struct Medians {
    elapsed: [f64; 2],
    shuffle_time: [f64; 2],
}

impl QueryReport {
    fn compute_medians(&self) -> Medians {
        let compute_both = |get_time: fn(&Sample) -> Duration| {
            self.samples.each_ref().map(|samples| compute_median(&sort_seconds(samples, get_time)))
        };
        Medians {
            elapsed: compute_both(|sample| sample.elapsed),
            shuffle_time: compute_both(|sample| sample.shuffle_time),
        }
    }

    /// Returns the range of a cluster's elapsed times relative to their median, for the cluster where it is wider.
    fn compute_noise(&self) -> f64 {
        let compute_range = |samples: &Vec<Sample>| {
            let seconds = sort_seconds(samples, |sample| sample.elapsed);
            (seconds[seconds.len() - 1] - seconds[0]) / compute_median(&seconds)
        };
        self.samples.iter().map(compute_range).fold(0.0, f64::max)
    }
}

fn sort_seconds(samples: &[Sample], get_time: fn(&Sample) -> Duration) -> Vec<f64> {
    let mut seconds: Vec<_> = samples.iter().map(|sample| get_time(sample).as_secs_f64()).collect();
    seconds.sort_by(f64::total_cmp);
    seconds
}

fn compute_median(sorted_values: &[f64]) -> f64 {
    sorted_values[(sorted_values.len() - 1) / 2].midpoint(sorted_values[sorted_values.len() / 2])
}

/// Prints a row for each of `queries`, their totals, and the totals as JSON.
pub(crate) fn print_report(queries: &[QueryReport]) {
    println!("{:23}{:^26}{:7}{:^26}", "", "query seconds", "", "seconds in shuffles");
    println!("query    rows  results ballista croupier  speedup  noise ballista croupier  speedup");
    let mut totals = Medians::default();
    for query in queries {
        let medians = query.compute_medians();
        for index in 0..2 {
            totals.elapsed[index] += medians.elapsed[index];
            totals.shuffle_time[index] += medians.shuffle_time[index];
        }
        println!(
            "{:>5} {:>7} {:>8} {} {:>5.0}% {}",
            query.number,
            query.row_count,
            if query.is_match { "equal" } else { "DIFFER" },
            format_times(medians.elapsed),
            100.0 * query.compute_noise(),
            format_times(medians.shuffle_time)
        );
    }
    println!(
        "{:22} {} {:6} {}",
        "total",
        format_times(totals.elapsed),
        "",
        format_times(totals.shuffle_time)
    );
    let summary = serde_json::json!({
        "matching_queries": queries.iter().filter(|query| query.is_match).count(),
        "ballista_seconds": totals.elapsed[0],
        "croupier_seconds": totals.elapsed[1],
        "ballista_shuffle_seconds": totals.shuffle_time[0],
        "croupier_shuffle_seconds": totals.shuffle_time[1],
    });
    println!("{summary}");
}

fn format_times([ballista, croupier]: [f64; 2]) -> String {
    format!("{ballista:>8.3} {croupier:>8.3} {:>7.2}x", ballista / croupier)
}
