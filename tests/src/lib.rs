//! What the whole-system tests share: real processes in a scratch folder, and small data.

#![allow(clippy::disallowed_methods, reason = "a failed look only fails the test")]

mod file_calls;
mod jobs;
mod s3;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

pub use file_calls::{FileCall, Verdict, intercept};
use gradhive_storage::{JobFolder, Summary};
pub use jobs::{CLICKS, assert_visits, clicks, weights, with_clicks};
use rustix::process::{Pid, Signal, kill_process};
pub use s3::{S3Server, s3_variables};

/// Only turns a hang into a failure: no test depends on speed.
const TIMEOUT: Duration = Duration::from_secs(900);
/// Set on every process of a sandbox, and inherited by their children.
const MARK: &str = "GRADHIVE_TEST_SANDBOX";

/// A path in the checkout.
pub fn in_repo(path: &str) -> PathBuf {
    // Not `env!`: checkouts that share a target folder also share this program.
    let package = std::env::var_os("CARGO_MANIFEST_DIR").expect("Cargo runs the tests");
    Path::new(&package).join("..").join(path)
}

/// `path`, if it exists. If not, the test is skipped aloud, or fails where all data must be there.
pub fn optional_data(path: PathBuf) -> Option<PathBuf> {
    if !path.exists() {
        assert!(
            std::env::var_os("GRADHIVE_REQUIRE_DATA").is_none(),
            "{} is missing",
            path.display()
        );
        // Not `eprintln!`, which the test runner would hide.
        let reason = format!("SKIPPED a test: {} is missing\n", path.display());
        std::io::Write::write_all(&mut std::io::stderr(), reason.as_bytes()).unwrap();
    }
    path.exists().then_some(path)
}

/// A program that `make test` installs, if it could.
pub fn test_tool(name: &str) -> Option<PathBuf> {
    let folder = std::env::var_os("GRADHIVE_TEST_TOOLS").unwrap_or("$GRADHIVE_TEST_TOOLS".into());
    optional_data(Path::new(&folder).join(name))
}

/// Waits until `look` finds something.
pub fn wait_until<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        let asked = Instant::now();
        if let Some(found) = look() {
            return found;
        }
        assert!(start.elapsed() < TIMEOUT, "gave up waiting until {what}");
        // A look that starts a program would otherwise take a core from what it waits for.
        let pause = 6 * asked.elapsed();
        std::thread::sleep(pause.clamp(Duration::from_millis(5), Duration::from_millis(250)));
    }
}

/// Asks one of a sandbox's processes, with `curl`'s `flags`. Gives the status and the body.
pub fn http(url: &str, flags: &[&str]) -> (u16, String) {
    let curl = ["--silent", "--noproxy", "*", "--write-out", "%{http_code}", url];
    let output = Command::new("curl").args(curl).args(flags).output().unwrap();
    let mut body = String::from_utf8(output.stdout).unwrap();
    (body.split_off(body.len() - 3).parse().unwrap(), body)
}

/// What the page at `url` is drawn from.
pub fn page_state(url: &str) -> serde_json::Value {
    serde_json::from_str(&http(&url.replace("/?", "/state?"), &[]).1).unwrap()
}

/// Sends a signal to one of a sandbox's processes.
pub fn signal(pid: u32, signal: Signal) {
    let _ = kill_process(Pid::from_raw(pid as i32).unwrap(), signal);
}

/// A scratch folder, which is the working folder of the processes started in it.
/// Dropping it kills those that are left.
pub struct Sandbox {
    dir: tempfile::TempDir,
    started: AtomicU32,
}

impl Default for Sandbox {
    fn default() -> Self {
        Self { dir: tempfile::tempdir().unwrap(), started: AtomicU32::new(0) }
    }
}

impl Sandbox {
    /// A path inside.
    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// Writes a file inside.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    /// Makes `target` appear inside, so that command lines need no quoting.
    pub fn link(&self, name: &str, target: &Path) {
        std::os::unix::fs::symlink(target, self.path(name)).unwrap();
    }

    /// Starts a command line, split at spaces. Leading `NAME=value` words set variables.
    pub fn spawn(&self, line: &str) -> Process {
        let words: Vec<&str> = line.split_whitespace().collect();
        let (variables, words) =
            words.split_at(words.iter().take_while(|word| word.contains('=')).count());
        // Test programs are in `deps/`, below the real ones.
        let programs =
            std::env::current_exe().unwrap().parent().unwrap().parent().unwrap().to_owned();
        let number = self.started.fetch_add(1, Ordering::Relaxed);
        let [stdout, stderr] =
            ["out", "err"].map(|stream| self.path(&format!(".{number}.{stream}")));
        let child = Command::new(programs.join(words[0]))
            .args(&words[1..])
            .current_dir(self.dir.path())
            .env_clear()
            .envs(std::env::vars().filter(|(name, _)| {
                name != "GRADHIVE_TOKEN"
                    && !name.starts_with("AWS_")
                    && !name.starts_with("KUBE")
                    && !name.to_lowercase().ends_with("_proxy")
            }))
            .env("PATH", format!("{}:{}", programs.display(), std::env::var("PATH").unwrap()))
            .env("CUDA_VISIBLE_DEVICES", "")
            .env("XDG_STATE_HOME", self.path(".state"))
            .env("AWS_CONFIG_FILE", self.path("aws-config"))
            .env("AWS_SHARED_CREDENTIALS_FILE", self.path("aws-credentials"))
            .env("KUBECONFIG", self.path("kubeconfig"))
            .envs(variables.iter().filter_map(|word| word.split_once('=')))
            .env(MARK, self.dir.path())
            .stdin(Stdio::null())
            .stdout(File::create(&stdout).unwrap())
            .stderr(File::create(&stderr).unwrap())
            .spawn();
        Process { child: child.expect("`make build` makes the programs"), stdout, stderr }
    }

    /// Runs a command line, and checks that it leaves no process.
    pub fn run(&self, line: &str) -> Ended {
        let ended = self.spawn(line).wait();
        self.await_no_process();
        ended
    }

    /// Runs a command of `tests/references.py` to success, and returns what it printed. `None` if the test is skipped.
    pub fn reference(&self, arguments: &str) -> Option<String> {
        let (python, script) = (test_tool("python/bin/python")?, in_repo("tests/references.py"));
        Some(
            self.run(&format!("{} {} {arguments}", python.display(), script.display()))
                .expect(0, "")
                .stdout,
        )
    }

    /// Runs `gradhive train` to success in the job folder `job`.
    pub fn train(&self, job: &str, flags: &str) -> Summary {
        self.run(&format!("gradhive train --job-dir {job} {flags}")).expect(0, "");
        self.summary(job)
    }

    /// Runs `gradhive evaluate` to success.
    pub fn evaluate(&self, flags: &str) -> BTreeMap<String, f64> {
        let ended = self.run(&format!("gradhive evaluate --json {flags}")).expect(0, "");
        let mut result: serde_json::Value = serde_json::from_str(&ended.stdout).unwrap();
        serde_json::from_value(result["metrics"].take()).unwrap()
    }

    /// A job's `summary.json`.
    pub fn summary(&self, job: &str) -> Summary {
        JobFolder::new(&self.path(job)).summary().unwrap().expect("the job wrote a summary")
    }

    /// The lines of a job's `metrics.jsonl` so far that are of `kind`.
    pub fn metrics(&self, job: &str, kind: &str) -> Vec<serde_json::Value> {
        let text = fs::read_to_string(self.path(job).join("metrics.jsonl")).unwrap_or_default();
        let lines =
            text.lines().filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok());
        lines.filter(|line| line["kind"] == kind).collect()
    }

    /// What `gradhive status --json` says.
    pub fn status(&self, job: &str) -> serde_json::Value {
        let ended = self.spawn(&format!("gradhive status {job} --json")).wait().expect(0, "");
        serde_json::from_str(&ended.stdout).unwrap()
    }

    /// The same, from a master that answers. On a busy machine `status` may not wait long enough for it.
    pub fn live_status(&self, job: &str) -> serde_json::Value {
        let is_live = |status: &serde_json::Value| {
            status["processes"][0]["addr"].as_str().is_some_and(|addr| !addr.is_empty())
        };
        wait_until("the master answers", || Some(self.status(job)).filter(is_live))
    }

    /// The folders of a job's checkpoints, the latest last.
    pub fn checkpoints(&self, job: &str) -> Vec<(u64, PathBuf)> {
        let checkpoints = JobFolder::new(&self.path(job)).checkpoints();
        checkpoints
            .list()
            .unwrap()
            .into_iter()
            .map(|id| (id.version, checkpoints.path(id)))
            .collect()
    }

    /// Waits until a job has told its user `text`.
    pub fn await_event(&self, job: &str, text: &str) {
        let events = || fs::read_to_string(self.path(job).join("events.jsonl")).ok();
        wait_until(text, || events().filter(|events| events.contains(text)));
    }

    /// Waits until all that was started from here has ended.
    pub fn await_no_process(&self) {
        wait_until("no process is left", || self.processes().is_empty().then_some(()));
    }

    /// Waits until a job has finished an epoch.
    pub fn await_training(&self, job: &str) {
        wait_until("the job trains", || self.metrics(job, "train").pop());
    }

    /// Every file of a job's export.
    pub fn export_files(&self, job: &str) -> BTreeMap<String, Vec<u8>> {
        let files = fs::read_dir(self.path(job).join("model")).unwrap().map(Result::unwrap);
        files
            .map(|file| (file.file_name().into_string().unwrap(), fs::read(file.path()).unwrap()))
            .collect()
    }

    /// An export's dense tensors by name, and each table's rows under its name.
    pub fn weights(&self, job: &str) -> BTreeMap<String, Vec<f32>> {
        weights(&self.path(job))
    }

    /// The live processes started from here, with their command lines.
    pub fn processes(&self) -> Vec<(u32, String)> {
        let mark = format!("{MARK}={}", self.dir.path().display());
        let found = fs::read_dir("/proc").unwrap().filter_map(|entry| {
            let path = entry.ok()?.path();
            let pid = path.file_name()?.to_str()?.parse().ok()?;
            fs::read(path.join("environ"))
                .ok()?
                .split(|&byte| byte == 0)
                .find(|v| *v == mark.as_bytes())?;
            Some((pid, fs::read_to_string(path.join("cmdline")).ok()?.replace('\0', " ")))
        });
        found.collect()
    }

    /// The id of the process whose command line holds `text`.
    pub fn pid_of(&self, text: &str) -> u32 {
        wait_until(text, || self.processes().into_iter().find(|(_, line)| line.contains(text))).0
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        self.processes().into_iter().for_each(|(pid, _)| signal(pid, Signal::KILL));
    }
}

/// A running program.
pub struct Process {
    child: Child,
    stdout: PathBuf,
    stderr: PathBuf,
}

impl Process {
    /// Its id.
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// All that it has written so far, standard output first.
    fn output(&self) -> String {
        [&self.stdout, &self.stderr]
            .map(|path| fs::read_to_string(path).unwrap_or_default())
            .concat()
    }

    /// The address that a role started by hand says it listens on.
    pub fn addr(&self) -> String {
        wait_until("it listens", || {
            let text = self.output();
            let (port, _) = text.split_once("127.0.0.1:")?.1.split_once([';', '\n'])?;
            Some(format!("127.0.0.1:{port}"))
        })
    }

    /// Waits until it has written `text`.
    pub fn await_output(&self, text: &str) {
        wait_until(text, || self.output().contains(text).then_some(()));
    }

    /// The address that it prints after `label`, on either stream.
    pub fn url(&self, label: &str) -> String {
        wait_until(label, || {
            let text = self.output();
            let (rest, _) = text.split_once(&format!("{label}http://"))?.1.split_once('\n')?;
            Some(format!("http://{rest}"))
        })
    }

    /// Waits for its end.
    pub fn wait(mut self) -> Ended {
        let status = wait_until("it ends", || self.child.try_wait().unwrap());
        let [stdout, stderr] =
            [self.stdout, self.stderr].map(|path| fs::read_to_string(path).unwrap());
        Ended { code: status.code(), stdout, stderr }
    }
}

/// What a program left.
#[derive(Debug)]
#[allow(missing_docs)]
pub struct Ended {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Ended {
    /// Checks the exit status, and that standard error holds `text` and no panic of gradhive's.
    #[track_caller]
    pub fn expect(self, code: i32, text: &str) -> Self {
        let as_expected = self.code == Some(code)
            && self.stderr.contains(text)
            && !self.stderr.contains("panicked at");
        assert!(
            as_expected,
            "expected status {code} and {text:?}, but got {:?}:\n{}",
            self.code, self.stderr
        );
        self
    }
}
