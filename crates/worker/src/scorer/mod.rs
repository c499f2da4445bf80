//! A worker program as a scorer: it builds one saved model, and scores what its parent sends.
//! `gradhive-score` has the other side.

mod model;

use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;

use gradhive_core::{Error, Result};
use gradhive_score::protocol::{Built, Call, Channel};
use model::Model;

use crate::framework::Framework;

pub(crate) fn run(framework: &mut dyn Framework) -> Result<()> {
    let socket = || {
        std::io::stdin().as_fd().try_clone_to_owned().map(UnixStream::from).map_err(Error::failed)
    };
    let mut channel = Channel::new(socket()?);
    end_only_with_parent(socket()?);
    let mut model = match channel.receive_start().and_then(|start| Model::build(framework, start)) {
        Ok(model) => model,
        // The parent shows it.
        Err(error) => return channel.answer(Err::<Built, _>(error)).map_err(Error::failed),
    };
    let mut answered = channel.answer(Ok(model.built()));
    // An error on the socket means that the parent has gone, and so has anyone to tell.
    while let Ok(call) = answered.and_then(|()| channel.receive()) {
        answered = match call {
            Call::Stage { layout, epochs, warms } => {
                channel.answer(model.stage(layout.into_owned(), epochs, warms))
            }
            Call::IsWarm => channel.answer(Ok(model.is_warm())),
            Call::Switch => channel.answer(model.switch()),
            Call::Probe => channel.answer(Ok(model.probe())),
            Call::Score { records, minibatch, wanted, outputs } => {
                channel.answer(model.score((minibatch, records.into_owned()), (wanted, &outputs)))
            }
            Call::Conclude(sums) => channel.answer(model.conclude(&sums)),
        };
    }
    Ok(())
}

/// Ends the process once the parent's end of `socket` is closed, even if the model is stuck. The parent
/// may have requests to finish after a signal, which systemd and others send to all its children too.
fn end_only_with_parent(socket: UnixStream) {
    for signal in [libc::SIGINT, libc::SIGTERM] {
        // SAFETY: ignoring a signal runs no handler.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
    std::thread::spawn(move || {
        let mut watched =
            libc::pollfd { fd: socket.as_raw_fd(), events: libc::POLLRDHUP, revents: 0 };
        // SAFETY: `poll` gets one valid entry, and `_exit` runs nothing that another thread could be using.
        unsafe {
            while libc::poll(&mut watched, 1, -1) < 1 {}
            libc::_exit(0)
        }
    });
}
