//! A worker's `/metrics`.

use gradhive_process::MetricsSnapshot;
use gradhive_rpc::proto::StepTimes;

pub(crate) fn fill(snapshot: &mut MetricsSnapshot, times: StepTimes, server_s: &[f64]) {
    let StepTimes { minibatches, read_s, pull_s, compute_s, push_s, wait_s } = times;
    let help = "Minibatches trained, after the first.";
    snapshot.put("gradhive_worker_minibatches_total", help, minibatches as f64);
    let phases = ["read", "pull", "compute", "push", "wait"];
    for (phase, seconds) in phases.into_iter().zip([read_s, pull_s, compute_s, push_s, wait_s]) {
        let help = "Where the time of those minibatches went.";
        snapshot.put_with("gradhive_worker_seconds_total", help, &[("phase", phase)], seconds);
    }
    for (id, &seconds) in server_s.iter().enumerate() {
        let (help, id) =
            ("Time in calls to a server, without waits for other workers.", id.to_string());
        snapshot.put_with("gradhive_worker_call_seconds_total", help, &[("ps", &id)], seconds);
    }
}
