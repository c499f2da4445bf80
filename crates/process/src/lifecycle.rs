//! What every gradhive process does as it starts and ends.

use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use gradhive_core::{Error, Result, Role};
use tokio::runtime::{Builder, Runtime};

/// Keeps the log of `role` within its limit, and copies this machine's logs to a job folder in a remote
/// store, for as long as the process lives.
pub fn look_after_logs(folder: &gradhive_storage::JobFolder, role: Role) {
    let logs = folder.logs();
    std::thread::spawn(move || {
        loop {
            std::thread::sleep(Duration::from_secs(10));
            logs.trim(role);
            logs.ship();
        }
    });
}

/// A tokio runtime with `threads` of its own, or none but the caller's.
pub fn runtime(threads: usize) -> Result<Runtime> {
    let mut builder =
        if threads == 0 { Builder::new_current_thread() } else { Builder::new_multi_thread() };
    let built = builder.worker_threads(threads.max(1)).enable_all().build();
    built.map_err(|e| Error::failed(format!("can't start a runtime: {e}")))
}

/// A number that tells this process from any other that has had its role.
pub fn incarnation() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64
}

/// A timeout that doesn't count the time for which this process was frozen.
pub async fn timeout_awake<T>(longest: Duration, future: impl Future<Output = T>) -> Option<T> {
    const SLICE: Duration = Duration::from_millis(250);
    let mut future = std::pin::pin!(future);
    for _ in 0..longest.as_millis().div_ceil(SLICE.as_millis()) {
        if let Ok(outcome) = tokio::time::timeout(SLICE, &mut future).await {
            return Some(outcome);
        }
    }
    None
}

/// Prints the error, if any, and gives the exit status.
pub fn exit_with(outcome: Result<()>) -> ExitCode {
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    tracing::error!("{error}");
    // Standard error may be the log too, and a launcher looks for the cause in its last line.
    crate::flush_log();
    crate::say(&format!("error: {error}"));
    ExitCode::from(error.exit_code())
}
