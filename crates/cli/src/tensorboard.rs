//! `--tensorboard`: the real TensorBoard, for as long as the job and a little longer.

use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::JoinHandle;

use gradhive_core::paths::is_remote;
use gradhive_core::printable;
use gradhive_core::settings::{Launcher, Span};
use gradhive_launch::JobSpec;
use gradhive_process::{HttpPort, Signals, say};
use rustix::process::{Pid, Signal, kill_process_group, set_parent_process_death_signal};

/// Ends it when dropped.
pub struct TensorBoard {
    group: Pid,
    address: String,
    linger: Span,
    has_ended: Arc<AtomicBool>,
    watcher: Option<JoinHandle<()>>,
}

/// The one beside the package's interpreter, since that environment may not be on PATH.
fn program() -> PathBuf {
    let beside = Path::new(&gradhive_launch::python()).with_file_name("tensorboard");
    // If the look fails, starting it shows why.
    let may_be_there =
        beside.is_absolute() && gradhive_storage::store::is_file(&beside) != Ok(false);
    if may_be_there { beside } else { "tensorboard".into() }
}

impl TensorBoard {
    /// Starts it if `job_spec` asks for that. One that can't be started is only a warning.
    pub fn start(job_spec: &JobSpec) -> Option<Self> {
        let warn = |why: &String| say(&format!("warning: the job runs without TensorBoard: {why}"));
        job_spec.settings.tensorboard.then(|| Self::spawn(job_spec))?.inspect_err(warn).ok()
    }

    fn spawn(job_spec: &JobSpec) -> Result<Self, String> {
        let (settings, job) = (&job_spec.settings, job_spec.folder());
        let folder = settings.tensorboard_dir.clone().unwrap_or(job.tensorboard());
        let holder = settings.tensorboard_dir.as_deref().unwrap_or(job.path()).parent();
        if settings.launcher == Some(Launcher::Kubernetes)
            && !is_remote(&folder)
            && holder.is_none_or(|holder| gradhive_storage::store::exists(holder) == Ok(false))
        {
            return Err(format!(
                "it runs on this machine, which lacks the pods' {}; mount it, or give a URL as --tensorboard-dir",
                folder.display()
            ));
        }
        let wanted = SocketAddr::new(Ipv4Addr::LOCALHOST.into(), settings.tensorboard_port);
        let (free, warning) = HttpPort::bind_near(wanted, "tensorboard");
        warning.iter().for_each(|warning| say(warning));
        let addr = free.ok_or("it has no port")?.addr;

        let mut command = Command::new(program());
        command.arg("--logdir").arg(&folder);
        command.args([format!("--host={}", addr.ip()), format!("--port={}", addr.port())]);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped()).process_group(0);
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        let mut child = command
            .spawn()
            .map_err(|e| format!("can't start it ({e}); `pip install tensorboard`"))?;

        let (group, has_ended) = (Pid::from_child(&child), Arc::new(AtomicBool::new(false)));
        let (stderr, is_expected) = (child.stderr.take().expect("it is piped"), has_ended.clone());
        let watcher = std::thread::spawn(move || {
            let lines = std::io::BufRead::split(std::io::BufReader::new(stderr), b'\n');
            let last = lines
                .map_while(Result::ok)
                .filter(|line| !line.is_empty())
                .last()
                .unwrap_or_default();
            if !is_expected.swap(true, Relaxed) {
                say(&format!(
                    "warning: TensorBoard has ended: {}",
                    printable(&String::from_utf8_lossy(&last))
                ));
            }
            let _ = child.wait();
        });
        let address = format!("http://{addr}/");
        say(&format!("TensorBoard: {address}"));
        Ok(Self {
            group,
            address,
            linger: settings.tensorboard_linger,
            has_ended,
            watcher: Some(watcher),
        })
    }

    /// Keeps it for `--tensorboard-linger`, or until a signal.
    pub fn linger(self) {
        let Ok(runtime) = gradhive_process::runtime(0) else { return };
        runtime.block_on(async {
            if let (Ok(mut signals), false) = (Signals::new(), self.has_ended.load(Relaxed)) {
                say(&format!(
                    "TensorBoard stays at {} for {}; Ctrl-C ends it now",
                    self.address, self.linger
                ));
                let _ = tokio::time::timeout(self.linger.0, signals.next()).await;
            }
        });
    }
}

impl Drop for TensorBoard {
    fn drop(&mut self) {
        if !self.has_ended.swap(true, Relaxed) {
            let _ = kill_process_group(self.group, Signal::KILL);
            let _ = self.watcher.take().map(JoinHandle::join);
        }
    }
}
