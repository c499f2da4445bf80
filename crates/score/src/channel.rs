//! The socket between a scorer and its parent. Each message follows its length.

use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;

use gradhive_core::{Error, Result, printable};
use gradhive_rpc::{PROTOCOL_VERSION, check_protocol};
use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use crate::protocol::{Call, Start};

const LENGTH_BYTES: usize = size_of::<u64>();

/// A result, or an error's message and whether the input is to blame.
type SentResult<T> = Result<T, (String, bool)>;

/// Is called whenever the socket has timed out or been interrupted. The wait goes on unless it fails.
pub(crate) type OnWait<'a> = &'a mut dyn FnMut() -> io::Result<()>;

/// One end of the socket.
#[derive(Debug)]
pub struct Channel {
    socket: BufReader<UnixStream>,
    buffer: Vec<u8>,
}

impl Channel {
    /// Takes either end.
    pub fn new(socket: UnixStream) -> Self {
        Self { socket: BufReader::with_capacity(1 << 16, socket), buffer: Vec::new() }
    }

    /// In JSON and after the protocol's version, so that a scorer of any release can refuse it clearly.
    pub(crate) fn send_start(&mut self, start: &Start, on_wait: OnWait) -> io::Result<()> {
        self.send(|out| Ok(serde_json::to_writer(out, &(PROTOCOL_VERSION, start))?), on_wait)
    }

    /// The scorer's side of that.
    pub fn receive_start(&mut self) -> Result<Start> {
        let json = self.receive(&mut || Ok(())).map_err(Error::failed)?;
        let (version, _): (String, IgnoredAny) =
            serde_json::from_slice(json).map_err(Error::failed)?;
        check_protocol(version.as_bytes())?;
        Ok(serde_json::from_slice::<(IgnoredAny, Start)>(json).map_err(Error::failed)?.1)
    }

    pub(crate) fn send_call(&mut self, call: &Call, on_wait: OnWait) -> io::Result<()> {
        self.send(|out| encode(call, out), on_wait)
    }

    /// Waits for the parent's next call.
    pub fn receive_call(&mut self) -> io::Result<Call<'static>> {
        postcard::from_bytes(self.receive(&mut || Ok(()))?).map_err(io::Error::other)
    }

    /// Sends the outcome of a call.
    pub fn answer(&mut self, outcome: Result<impl Serialize>) -> io::Result<()> {
        let is_input = |error: &Error| error.kind == gradhive_core::ErrorKind::Input;
        let answer: SentResult<_> =
            outcome.map_err(|error| (error.message.clone(), is_input(&error)));
        self.send(|out| encode(&answer, out), &mut || Ok(()))
    }

    pub(crate) fn receive_answer<T: DeserializeOwned>(
        &mut self,
        on_wait: OnWait,
    ) -> io::Result<Result<T>> {
        let answer: SentResult<T> =
            postcard::from_bytes(self.receive(on_wait)?).map_err(io::Error::other)?;
        Ok(answer.map_err(|(message, is_input)| match is_input {
            true => Error::input(printable(&message)),
            false => Error::failed(printable(&message)),
        }))
    }

    fn send(
        &mut self,
        write: impl FnOnce(&mut Vec<u8>) -> io::Result<()>,
        on_wait: OnWait,
    ) -> io::Result<()> {
        self.buffer.clear();
        self.buffer.resize(LENGTH_BYTES, 0);
        write(&mut self.buffer)?;
        let len = (self.buffer.len() - LENGTH_BYTES) as u64;
        self.buffer[..LENGTH_BYTES].copy_from_slice(&len.to_le_bytes());
        transfer(
            self.buffer.len(),
            |done| self.socket.get_mut().write(&self.buffer[done..]),
            on_wait,
        )
    }

    fn receive(&mut self, on_wait: OnWait) -> io::Result<&[u8]> {
        let mut len = [0; LENGTH_BYTES];
        transfer(LENGTH_BYTES, |done| self.socket.read(&mut len[done..]), on_wait)?;
        self.buffer.resize(u64::from_le_bytes(len) as usize, 0);
        transfer(self.buffer.len(), |done| self.socket.read(&mut self.buffer[done..]), on_wait)?;
        Ok(&self.buffer)
    }
}

fn encode(message: &impl Serialize, out: &mut Vec<u8>) -> io::Result<()> {
    postcard::to_io(message, out).map(drop).map_err(io::Error::other)
}

/// Calls `step` with the bytes that are done, until it has done `len`.
fn transfer(
    len: usize,
    mut step: impl FnMut(usize) -> io::Result<usize>,
    on_wait: OnWait,
) -> io::Result<()> {
    let mut done = 0;
    while done < len {
        match step(done) {
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Ok(more) => done += more,
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
            {
                on_wait()?
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
