//! Writes metrics whose values are read at each scrape.

use std::fmt;
use std::time::Duration;

use croupier_transport::LatencyHistogram;
use prometheus_client::encoding::{
    DescriptorEncoder, EncodeCounterValue, EncodeGaugeValue, EncodeLabelSet, MetricEncoder, NoLabelSet,
};
use prometheus_client::metrics::MetricType;

/// Each method writes one metric. `name` has no `croupier_` prefix, and that of a counter has no `_total` suffix.
pub(super) struct MetricWriter<'a>(pub(super) DescriptorEncoder<'a>);

impl MetricWriter<'_> {
    pub(super) fn write_counter(
        &mut self,
        name: &str,
        help: &str,
        value: impl EncodeCounterValue,
    ) -> fmt::Result {
        let mut encoder = self.0.encode_descriptor(name, help, None, MetricType::Counter)?;
        encoder.encode_counter::<NoLabelSet, _, u64>(&value, None)
    }

    pub(super) fn write_gauge(
        &mut self,
        name: &str,
        help: &str,
        value: impl EncodeGaugeValue,
    ) -> fmt::Result {
        self.0.encode_descriptor(name, help, None, MetricType::Gauge)?.encode_gauge(&value)
    }

    pub(super) fn write_histogram(
        &mut self,
        name: &str,
        help: &str,
        value: &LatencyHistogram,
    ) -> fmt::Result {
        encode_histogram(&mut self.0.encode_descriptor(name, help, None, MetricType::Histogram)?, value)
    }

    /// `series` yields the labels and the value of each series, such as `([("reason", "unsupported")], 3)`.
    pub(super) fn write_counters(
        &mut self,
        name: &str,
        help: &str,
        series: impl IntoIterator<Item = (impl EncodeLabelSet, u64)>,
    ) -> fmt::Result {
        let mut encoder = self.0.encode_descriptor(name, help, None, MetricType::Counter)?;
        series.into_iter().try_for_each(|(labels, value)| {
            encoder.encode_family(&labels)?.encode_counter::<NoLabelSet, _, u64>(&value, None)
        })
    }

    pub(super) fn write_gauges(
        &mut self,
        name: &str,
        help: &str,
        series: impl IntoIterator<Item = (impl EncodeLabelSet, u64)>,
    ) -> fmt::Result {
        let mut encoder = self.0.encode_descriptor(name, help, None, MetricType::Gauge)?;
        series
            .into_iter()
            .try_for_each(|(labels, value)| encoder.encode_family(&labels)?.encode_gauge(&value))
    }

    pub(super) fn write_histograms(
        &mut self,
        name: &str,
        help: &str,
        series: impl IntoIterator<Item = (impl EncodeLabelSet, LatencyHistogram)>,
    ) -> fmt::Result {
        let mut encoder = self.0.encode_descriptor(name, help, None, MetricType::Histogram)?;
        series
            .into_iter()
            .try_for_each(|(labels, value)| encode_histogram(&mut encoder.encode_family(&labels)?, &value))
    }
}

fn encode_histogram(encoder: &mut MetricEncoder<'_>, histogram: &LatencyHistogram) -> fmt::Result {
    // Dividing an integer gives the nearest float, which prints as the decimal bound.
    let to_seconds = |bound: Duration| bound.as_micros() as f64 / 1e6;
    let buckets =
        histogram.iter_buckets().map(|(bound, count)| (bound.map_or(f64::INFINITY, to_seconds), count));
    let buckets: Vec<_> = buckets.collect();
    encoder.encode_histogram::<NoLabelSet>(histogram.sum().as_secs_f64(), histogram.count(), &buckets, None)
}
