//! Sees each file call of a command and of all that it starts, and makes chosen ones wait or fail.
//!
//! A seccomp filter holds up each such call until this process has let it through or answered it
//! with an error. A preloaded library would miss the renames and locks, which bypass libc.

use std::collections::HashMap;
use std::ffi::{CStr, OsStr};
use std::fmt;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, TryRecvError};
use std::time::{Duration, Instant};

use libc::{c_long, seccomp_notif, seccomp_notif_resp, sock_filter};

use crate::{Ended, Sandbox};

/// One call, named in a way that holds from one run of a job to the next.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct FileCall {
    /// The name of the program that made it.
    pub program: String,
    /// `stat`, `list`, `open`, `read`, `write`, `rename`, `sync`, `lock`, `mkdir` or `remove`.
    pub verb: &'static str,
    /// From the watched folder on, with `*` for the random part of a temporary name.
    pub path: String,
    /// Counts, from 1, the calls that are alike in all of the above.
    pub number: u32,
}

impl fmt::Display for FileCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} {} #{}", self.program, self.verb, self.path, self.number)
    }
}

/// Which of a call's arguments say what file it is about.
#[derive(Clone, Copy)]
enum Subject {
    /// The first is a descriptor.
    Descriptor,
    /// This one is a path.
    Path(usize),
    /// This one is a folder's descriptor, and the next a path from there.
    Below(usize),
}

/// A rename goes by its destination, since its source often has a random name.
const CALLS: &[(c_long, &str, Subject)] = &[
    (libc::SYS_statx, "stat", Subject::Below(0)),
    (libc::SYS_newfstatat, "stat", Subject::Below(0)),
    (libc::SYS_readlinkat, "stat", Subject::Below(0)),
    (libc::SYS_fstat, "stat", Subject::Descriptor),
    (libc::SYS_getdents64, "list", Subject::Descriptor),
    (libc::SYS_openat, "open", Subject::Below(0)),
    (libc::SYS_read, "read", Subject::Descriptor),
    (libc::SYS_pread64, "read", Subject::Descriptor),
    (libc::SYS_write, "write", Subject::Descriptor),
    (libc::SYS_pwrite64, "write", Subject::Descriptor),
    (libc::SYS_ftruncate, "write", Subject::Descriptor),
    (libc::SYS_renameat, "rename", Subject::Below(2)),
    (libc::SYS_renameat2, "rename", Subject::Below(2)),
    (libc::SYS_linkat, "rename", Subject::Below(2)),
    (libc::SYS_fsync, "sync", Subject::Descriptor),
    (libc::SYS_fdatasync, "sync", Subject::Descriptor),
    (libc::SYS_flock, "lock", Subject::Descriptor),
    (libc::SYS_mkdirat, "mkdir", Subject::Below(0)),
    (libc::SYS_unlinkat, "remove", Subject::Below(0)),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_readlink, "stat", Subject::Path(0)),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_open, "open", Subject::Path(0)),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_rename, "rename", Subject::Path(1)),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_mkdir, "mkdir", Subject::Path(0)),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_unlink, "remove", Subject::Path(0)),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_rmdir, "remove", Subject::Path(0)),
];

impl Sandbox {
    /// As [`Self::run`], but `fails` is asked about each call on a file in one of the `watched`
    /// folders, and is told the thread that made it. If it says so, the call fails with EIO.
    pub fn run_failing(
        &self,
        line: &str,
        watched: &[PathBuf],
        mut fails: impl FnMut(&FileCall, u32) -> bool + Send,
    ) -> Ended {
        let judge = |call: &FileCall, thread, _| match fails(call, thread) {
            true => Verdict::Fail,
            false => Verdict::Pass,
        };
        let follow = |process: crate::Process| {
            let ended = process.wait();
            self.await_no_process();
            ended
        };
        intercept((watched, &[]), judge, || self.spawn(line), follow)
    }
}

/// What becomes of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// It is made.
    Pass,
    /// It fails with EIO.
    Fail,
    /// It is judged again in a moment.
    Wait,
}

/// Gives what `start` returns to `follow`. Until that returns, `judge` decides on each call that the
/// threads and processes of `start` make in the `watched` folders. It is told the thread that made
/// the call, and how long that has waited. Calls whose verb is `unseen` run at full speed.
pub fn intercept<Started: Send, T>(
    (watched, unseen): (&[PathBuf], &[&str]),
    mut judge: impl FnMut(&FileCall, u32, Duration) -> Verdict + Send,
    start: impl FnOnce() -> Started + Send,
    follow: impl FnOnce(Started) -> T,
) -> T {
    std::thread::scope(|scope| {
        // Dropped on a panic too, so that the scope can end.
        let (_running, has_ended) = mpsc::channel::<()>();
        let (sender, listener) = mpsc::channel();
        // The filter binds the thread that sets it and that thread's children, and no others.
        let starter = scope.spawn(move || {
            sender.send(set_filter(unseen).expect("the kernel has seccomp's listeners")).unwrap();
            start()
        });
        let listener = listener.recv().unwrap();
        scope.spawn(move || {
            let (mut counts, mut waiting) = (HashMap::new(), Vec::new());
            while has_ended.try_recv() == Err(TryRecvError::Empty) {
                match receive(&listener).map(|request| (request, describe(&request, watched))) {
                    Some((request, Some(call))) => {
                        let count = counts.entry(call.clone()).or_insert(0);
                        *count += 1;
                        waiting.push((
                            request,
                            FileCall { number: *count, ..call },
                            Instant::now(),
                        ));
                    }
                    Some((request, None)) => answer(&listener, request.id, false),
                    None => {}
                }
                waiting.retain(|(request, call, since)| {
                    let verdict = judge(call, request.pid, since.elapsed());
                    if verdict != Verdict::Wait {
                        answer(&listener, request.id, verdict == Verdict::Fail);
                    }
                    verdict == Verdict::Wait
                });
            }
        });
        follow(starter.join().unwrap())
    })
}

/// Has each of this thread's [`CALLS`] wait for an answer on the descriptor that is returned.
fn set_filter(unseen: &[&str]) -> io::Result<OwnedFd> {
    let calls = Vec::from_iter(CALLS.iter().filter(|(_, verb, _)| !unseen.contains(verb)));
    let step =
        |code: u32, k: u32, jt: usize| sock_filter { code: code as u16, jt: jt as u8, jf: 0, k };
    // It loads the call's number, and each match jumps to the last step.
    let mut steps = vec![step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0)];
    for (place, &&(number, ..)) in calls.iter().enumerate() {
        steps.push(step(libc::BPF_JMP | libc::BPF_JEQ, number as u32, calls.len() - place));
    }
    steps.push(step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0));
    steps.push(step(libc::BPF_RET, libc::SECCOMP_RET_USER_NOTIF, 0));
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // SAFETY: `program` and its steps outlive the calls, and nothing else owns the new descriptor.
    unsafe {
        libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1_u64, 0_u64, 0_u64, 0_u64);
        let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER);
        match libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program) {
            ..0 => Err(io::Error::last_os_error()),
            listener => Ok(OwnedFd::from_raw_fd(listener as i32)),
        }
    }
}

/// The next call, unless none comes in a moment or its thread has been killed.
fn receive(listener: &OwnedFd) -> Option<seccomp_notif> {
    const WAIT_MS: i32 = 20;
    let mut wanted = libc::pollfd { fd: listener.as_raw_fd(), events: libc::POLLIN, revents: 0 };
    // SAFETY: each call gets a pointer to the struct that it expects, and zeros are a valid request.
    unsafe {
        libc::poll(&raw mut wanted, 1, WAIT_MS);
        let mut request: seccomp_notif = std::mem::zeroed();
        let is_received = wanted.revents & libc::POLLIN != 0
            && libc::ioctl(wanted.fd, libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut request) == 0;
        is_received.then_some(request)
    }
}

fn answer(listener: &OwnedFd, id: u64, is_failed: bool) {
    let (error, flags) = match is_failed {
        true => (-libc::EIO, 0),
        false => (0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
    };
    let response = seccomp_notif_resp { id, val: 0, error, flags };
    // SAFETY: the pointer is to the struct that the call expects. It fails only if the thread has gone.
    unsafe {
        libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &raw const response)
    };
}

/// The call, with no number yet, if it is about a file in one of the `watched` folders.
fn describe(request: &seccomp_notif, watched: &[PathBuf]) -> Option<FileCall> {
    let (thread, arguments) = (PathBuf::from(format!("/proc/{}", request.pid)), request.data.args);
    let &(_, verb, subject) = CALLS.iter().find(|call| call.0 == c_long::from(request.data.nr))?;
    let opened = |descriptor: i32| match descriptor {
        libc::AT_FDCWD => fs::read_link(thread.join("cwd")).ok(),
        _ => fs::read_link(thread.join(format!("fd/{descriptor}"))).ok(),
    };
    let text_at = |address: u64| {
        let mut bytes = [0; libc::PATH_MAX as usize];
        let count = File::open(thread.join("mem")).ok()?.read_at(&mut bytes, address).ok()?;
        let text = CStr::from_bytes_until_nul(&bytes[..count]).ok()?;
        Some(PathBuf::from(OsStr::from_bytes(text.to_bytes())))
    };
    let path = match subject {
        Subject::Descriptor => opened(arguments[0] as i32)?,
        Subject::Path(at) => opened(libc::AT_FDCWD)?.join(text_at(arguments[at])?),
        Subject::Below(at) => opened(arguments[at] as i32)?.join(text_at(arguments[at + 1])?),
    };
    let folder = watched.iter().find(|folder| path.starts_with(folder))?;
    let program = fs::read_link(thread.join("exe")).ok()?;
    Some(FileCall {
        program: program.file_name()?.to_string_lossy().into_owned(),
        verb,
        path: without_random_names(path.strip_prefix(folder.parent()?).ok()?),
        number: 0,
    })
}

fn without_random_names(path: &Path) -> String {
    let names = path.iter().map(OsStr::to_string_lossy).map(|name| match name.rsplit_once('-') {
        Some((start, _)) if name.starts_with(".gradhive-partial-") => format!("{start}-*"),
        _ => name.into_owned(),
    });
    Vec::from_iter(names).join("/")
}
