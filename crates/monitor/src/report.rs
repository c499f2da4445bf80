//! All that is known of a job, as `status --json` and the page give it.

use std::collections::BTreeMap;

use gradhive_rpc::proto::{Process, ProgressResponse};
use gradhive_rpc::{proto, wire_struct};
use gradhive_storage::{Evaluation, Recovery, Summary};
use serde::Serialize;
use serde_json::{Value, json};

use crate::{Checkup, History, Vitals};

/// What a master tells beside its progress.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[allow(missing_docs)]
pub struct Details {
    pub job_name: String,
    pub model_def: String,
    pub elapsed_s: Option<f64>,
    pub checkup: Checkup,
    /// The steps of those that are kept, the latest last.
    pub checkpoints: Vec<u64>,
    /// Absent if the job exports its last weights, since it then keeps no best checkpoint.
    pub best_version: Option<u64>,
    /// The metric that picks the best model.
    pub monitor: Option<String>,
    /// Why training has come to a halt, if it has.
    pub stall: Option<String>,
    pub evaluation: Option<Evaluation>,
    /// These two are only for the page.
    pub recoveries: Vec<Recovery>,
    pub history: History,
}

wire_struct!(Details as proto::Details {
    job_name, model_def, elapsed_s, checkup, checkpoints, best_version, evaluation, recoveries, history,
    monitor, stall,
});

/// A job at one moment.
#[derive(Clone, Debug, Default)]
pub struct Report {
    /// Once it has ended.
    pub summary: Option<Summary>,
    /// Whether it has a master, or waits for one.
    pub is_running: bool,
    /// It is running, but its master refuses this user.
    pub lacks_token: bool,
    /// From its master, or else from its folder.
    pub progress: ProgressResponse,
    /// Likewise.
    pub details: Details,
    /// On Kubernetes, the pod of each role and id.
    pub pods: BTreeMap<(String, u32), String>,
}

/// At the job's mean speed, with as much time for evaluations as they have taken so far.
pub fn seconds_left(progress: &ProgressResponse) -> Option<f64> {
    let records = progress.records_total.saturating_sub(progress.records_trained);
    let rate = progress.samples_per_s.filter(|_| progress.stream.is_none());
    rate.map(|rate| records as f64 * (1.0 / rate + progress.pause_s_per_record))
}

/// The shards that have fewer copies than they should.
fn short_shards(progress: &ProgressResponse) -> Vec<usize> {
    let is_short = |&shard: &usize| progress.shard_copies[shard] < progress.wanted_copies;
    (0..progress.shard_copies.len()).filter(is_short).collect()
}

fn merged(mut object: Value, more: Value) -> Value {
    if let (Some(object), Value::Object(more)) = (object.as_object_mut(), more) {
        object.extend(more);
    }
    object
}

impl Report {
    /// One word, and why unless the job runs.
    pub fn status(&self) -> (String, Option<&str>) {
        match &self.summary {
            Some(summary) => (format!("{:?}", summary.status).to_lowercase(), Some(&summary.cause)),
            None if self.is_running => ("running".to_owned(), None),
            None => (
                "interrupted".to_owned(),
                Some("its master ended without finishing it; the same `gradhive train` resumes it"),
            ),
        }
    }

    /// The steps and the records that have been trained.
    pub fn trained(&self) -> (u64, u64) {
        let ended = self.summary.as_ref().map(|end| (end.model_version, end.records_trained));
        ended.unwrap_or((self.progress.model_version, self.progress.records_trained))
    }

    /// Each live process, with its vitals if there are any.
    pub fn processes(&self) -> impl Iterator<Item = (&Process, Option<&Vitals>)> {
        let all = self.details.checkup.processes.iter();
        let known: BTreeMap<_, _> = all.map(|vitals| ((&vitals.role, vitals.id), vitals)).collect();
        let processes = self.progress.processes.iter();
        processes.map(move |process| (process, known.get(&(&process.role, process.id)).copied()))
    }

    /// The notes that no advice repeats.
    fn other_notes(&self) -> Vec<&String> {
        let advice = &self.details.checkup.advice;
        let is_new = |note: &&String| !advice.iter().any(|advice| advice.message.contains(*note));
        self.progress.notes.iter().filter(is_new).collect()
    }

    /// What `status --json` prints.
    pub fn to_json(&self) -> Value {
        let process = |(Process { role, id, addr, pid }, vitals): (&Process, Option<&Vitals>)| {
            let known = match self.pods.get(&(role.clone(), *id)) {
                Some(pod) => json!({"role": role, "id": id, "addr": addr, "pod": pod}),
                None => json!({"role": role, "id": id, "addr": addr, "pid": pid}),
            };
            merged(known, json!(vitals))
        };
        let ((status, cause), (steps, records)) = (self.status(), self.trained());
        let (progress, checkup) = (&self.progress, &self.details.checkup);
        json!({
            "status": status,
            "cause": cause,
            "activity": self.is_running.then_some(&progress.activity),
            "stall": self.details.stall,
            "model_version": steps,
            "records_trained": records,
            "records_total": progress.records_total,
            "loss": progress.loss,
            "samples_per_s": progress.samples_per_s,
            "seconds_left": seconds_left(progress).filter(|_| self.is_running),
            "step_ms": checkup.step_ms,
            "evaluation": self.details.evaluation,
            "stream": progress.stream.as_ref().map(|own| json!({
                "lag_records": own.lag_records,
                "lag_files": own.lag_files,
                "published_version": own.published_version,
                "hold": own.hold,
                "outage": own.outage,
            })),
            "checkpoint_version": progress.checkpoint_version,
            "recoveries": progress.recoveries,
            "notes": progress.notes,
            "short_shards": short_shards(progress),
            "advice": checkup.advice,
            "processes": self.processes().map(process).collect::<Vec<_>>(),
        })
    }

    /// What the page is drawn from.
    pub(crate) fn to_page_json(&self) -> Value {
        let Self { summary, progress, details, .. } = self;
        let more = json!({
            "epoch": progress.epoch,
            "epochs": progress.epochs,
            "notes": self.other_notes(),
            "summary": summary,
            "details": details,
            // The details have them all, the lost ones too.
            "processes": [],
        });
        merged(self.to_json(), more)
    }
}
