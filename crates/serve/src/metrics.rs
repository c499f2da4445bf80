//! What the server tells Prometheus. docs/serving.md lists the metrics.

use std::collections::BTreeMap;
use std::time::Duration;

use gradhive_model::Schema;
use gradhive_model::metrics::IdCounts;
use gradhive_process::{MetricsSnapshot, Probe};
use gradhive_score::Weights;
use http::StatusCode;
use parking_lot::Mutex;
use prometheus::{
    Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, Opts, exponential_buckets,
};

pub(crate) struct Metrics {
    probe: Probe,
    requests: IntCounterVec,
    latency: HistogramVec,
    batch_records: Histogram,
    pub refused_models: IntCounter,
    pub lost_workers: IntCounter,
    features: Mutex<Features>,
}

#[derive(Default)]
struct Features {
    ids: IdCounts,
    /// The same, since the present weights were loaded.
    recent_ids: IdCounts,
    out_of_range: BTreeMap<String, u64>,
}

impl Metrics {
    pub(crate) fn new() -> Self {
        let make = || -> prometheus::Result<Self> {
            let histogram = |name: &str, help: &str, first, count| {
                exponential_buckets(first, 2.0, count)
                    .map(|buckets| HistogramOpts::new(name, help).buckets(buckets))
            };
            let requests = Opts::new(
                "gradhive_serve_requests_total",
                "Requests for predictions, by their HTTP status or its like in gRPC.",
            );
            let latency = histogram(
                "gradhive_serve_request_seconds",
                "From a request's headers to its predictions.",
                125e-6,
                18,
            )?;
            let batches = histogram(
                "gradhive_serve_batch_records",
                "The records in each batch that was scored.",
                1.0,
                15,
            )?;
            Ok(Self {
                probe: Probe::default(),
                requests: IntCounterVec::new(requests, &["protocol", "status"])?,
                latency: HistogramVec::new(latency, &["protocol"])?,
                batch_records: Histogram::with_opts(batches)?,
                refused_models: IntCounter::new(
                    "gradhive_serve_refused_models_total",
                    "Tries at a newer model that failed.",
                )?,
                lost_workers: IntCounter::new(
                    "gradhive_serve_lost_workers_total",
                    "Workers that died or hung.",
                )?,
                features: Mutex::default(),
            })
        };
        make().expect("the names of metrics and labels are constants")
    }

    /// Only predictions count towards the latency, since quick refusals would hide an overload.
    pub(crate) fn count_request(&self, protocol: &str, status: StatusCode, time: Duration) {
        self.requests.with_label_values(&[protocol, status.as_str()]).inc();
        if status.is_success() {
            self.latency.with_label_values(&[protocol]).observe(time.as_secs_f64());
        }
    }

    /// `out_of_range` has a count for each dense feature.
    pub(crate) fn count_batch(
        &self,
        records: usize,
        ids: &IdCounts,
        (schema, out_of_range): (&Schema, &[u64]),
    ) {
        self.batch_records.observe(records as f64);
        let mut features = self.features.lock();
        features.recent_ids.merge(ids);
        for (feature, &count) in
            schema.dense.iter().zip(out_of_range).filter(|(_, count)| **count > 0)
        {
            *features.out_of_range.entry(feature.name.clone()).or_default() += count;
        }
    }

    pub(crate) fn note_new_weights(&self) {
        let features = &mut *self.features.lock();
        features.ids.merge(&std::mem::take(&mut features.recent_ids));
    }

    pub(crate) fn text(&self, weights: Option<&Weights>, queued: usize) -> String {
        let mut all = MetricsSnapshot::of(("serve", 0), self.probe.usage());
        all.add(self.requests.clone());
        all.add(self.latency.clone());
        all.add(self.batch_records.clone());
        all.add(self.refused_models.clone());
        all.add(self.lost_workers.clone());
        all.put(
            "gradhive_serve_model_version",
            "The steps that the model was trained for.",
            weights.map(|own| own.model_version as f64),
        );
        if let Some(Weights { digest, .. }) = weights {
            let help = "Always 1. Its label says which model is being served.";
            all.put_with("gradhive_serve_model_info", help, &[("digest", digest)], 1.0);
        }
        all.put(
            "gradhive_serve_queue_places",
            "Places of --max-queue that are taken.",
            queued as f64,
        );
        let features = self.features.lock();
        let mut put = |name, help, feature: &str, value| {
            all.put_with(name, help, &[("feature", feature)], value)
        };
        // A counter adds up the values that it is given.
        for (feature, &(ids, unseen)) in features.ids.0.iter().chain(&features.recent_ids.0) {
            put("gradhive_serve_ids_total", "Ids that were scored.", feature, ids as f64);
            put(
                "gradhive_serve_unseen_ids_total",
                "Those among them that had no row.",
                feature,
                unseen as f64,
            );
        }
        for (feature, &(ids, unseen)) in
            features.recent_ids.0.iter().filter(|(_, counts)| counts.0 > 0)
        {
            let help =
                "The share of ids that had no row, since this version of the model was loaded.";
            put("gradhive_serve_unseen_id_share", help, feature, unseen as f64 / ids as f64);
        }
        for (feature, &count) in &features.out_of_range {
            put(
                "gradhive_serve_out_of_range_total",
                "Numbers outside the range of the training data.",
                feature,
                count as f64,
            );
        }
        all.into_text()
    }
}
