//! A worker program as a scorer: it builds one saved model, and scores what its parent sends.
//! `gradhive-score` has the other side.

mod model;

use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;

use gradhive_core::{Error, Result};
use gradhive_score::Channel;
use gradhive_score::protocol::{Built, Call};
use model::Model;

use crate::framework::Framework;

pub(crate) fn run(framework: &mut dyn Framework) -> Result<()> {
    let socket = || {
        std::io::stdin().as_fd().try_clone_to_owned().map(UnixStream::from).map_err(Error::failed)
    };
    let mut channel = Channel::new(socket()?);
    end_only_with_parent(socket()?);
    // Neither the model nor a process that it starts may read the socket, or keep it open.
    let nothing = std::fs::File::open("/dev/null").map_err(Error::failed)?;
    // SAFETY: both descriptors are open, and the socket has been duplicated.
    unsafe { libc::dup2(nothing.as_raw_fd(), libc::STDIN_FILENO) };
    let mut model = match channel.receive_start().and_then(|start| Model::build(framework, start)) {
        Ok(model) => model,
        // The parent shows it.
        Err(error) => return channel.answer(Err::<Built, _>(error)).map_err(Error::failed),
    };
    let mut answered = channel.answer(Ok(model.built()));
    // An error on the socket means that the parent has gone, and so has anyone to tell.
    while let Ok(call) = answered.and_then(|()| channel.receive_call()) {
        answered = match call {
            Call::Stage { layers, epochs, warms } => {
                channel.answer(model.stage(layers, epochs, warms))
            }
            Call::IsWarm => channel.answer(Ok(model.is_warm())),
            Call::Switch => channel.answer(model.switch()),
            Call::Probe => channel.answer(Ok(model.probe())),
            Call::CountItems(counts) => {
                model.count_items(counts.into_owned());
                channel.answer(Ok(()))
            }
            Call::Score { records, minibatch, wanted, outputs } => {
                channel.answer(model.score((minibatch, records.into_owned()), (wanted, &outputs)))
            }
            Call::Conclude(sums) => channel.answer(model.conclude(&sums)),
        };
    }
    end_group()
}

/// Ends the process once the parent's end of `socket` is closed, even if the model is stuck. The parent
/// may have requests to finish after a signal, which systemd and others send to all its children too.
fn end_only_with_parent(socket: UnixStream) {
    // Unlike an ignored signal, a handler is not passed on to the processes that the model starts.
    extern "C" fn do_nothing(_: libc::c_int) {}
    for signal in [libc::SIGINT, libc::SIGTERM] {
        // SAFETY: the handler does nothing.
        unsafe {
            libc::signal(signal, do_nothing as extern "C" fn(libc::c_int) as libc::sighandler_t)
        };
    }
    std::thread::spawn(move || {
        let mut watched =
            libc::pollfd { fd: socket.as_raw_fd(), events: libc::POLLRDHUP, revents: 0 };
        // SAFETY: `poll` gets one valid entry.
        while unsafe { libc::poll(&mut watched, 1, -1) } < 1 {}
        end_group()
    });
}

/// Ends this process, and any that its model has started.
fn end_group() -> ! {
    // SAFETY: the calls take plain numbers. A group with this process's id is one that was made for it.
    unsafe {
        libc::kill(-libc::getpid(), libc::SIGKILL);
        libc::_exit(0)
    }
}
