//! Sends prepared HTTP requests to a server, and prints a line for each reply: when its request was
//! due and how long it took, in seconds, and its status. The status is 0 if the connection failed.
//!
//! Usage: `bench-load ADDRESS REQUESTS CONNECTIONS SECONDS [REQUESTS_PER_SECOND]`
//!
//! In the file `REQUESTS`, each whole request follows its length in four bytes. With no rate, each
//! connection sends its next as soon as it has a reply. With one, a request's time counts from when it
//! was due, so that a server which stalls can't hide the requests that it held up.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

type Connection = BufReader<TcpStream>;

fn connect(addr: &str) -> io::Result<Connection> {
    let stream = TcpStream::connect(addr)?;
    stream.set_nodelay(true)?;
    Ok(BufReader::new(stream))
}

/// Gives the reply's status, and whether the connection stays open.
fn exchange(connection: &mut Connection, request: &[u8]) -> io::Result<(u16, bool)> {
    connection.get_mut().write_all(request)?;
    let mut lines = connection.by_ref().lines();
    let first = lines.next().ok_or(io::ErrorKind::UnexpectedEof)??;
    let status = first.split(' ').nth(1).and_then(|status| status.parse().ok());
    let (mut len, mut stays) = (0, true);
    for line in lines {
        match line?.to_ascii_lowercase().split_once(": ") {
            Some(("content-length", value)) => len = value.parse().map_err(io::Error::other)?,
            Some(("connection", value)) => stays = value != "close",
            Some(_) => {}
            None => break,
        }
    }
    connection.read_exact(&mut vec![0; len])?;
    Ok((status.ok_or(io::ErrorKind::InvalidData)?, stays))
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let args = Vec::from_iter(std::env::args().skip(1));
    let [addr, file, connections, seconds, rate @ ..] = &args[..] else {
        return Err("give ADDRESS REQUESTS CONNECTIONS SECONDS [REQUESTS_PER_SECOND]".into());
    };
    let (connections, length) = (connections.parse()?, Duration::from_secs_f64(seconds.parse()?));
    let rate: Option<f64> = rate.first().map(|rate| rate.parse()).transpose()?;
    let bytes = std::fs::read(file)?;
    let (mut rest, mut requests) = (&bytes[..], Vec::new());
    while let Some((len, after)) = rest.split_first_chunk() {
        let request;
        (request, rest) = after.split_at(u32::from_le_bytes(*len) as usize);
        requests.push(request);
    }

    let (start, next) = (Instant::now(), AtomicUsize::new(0));
    let send_all = || {
        let (mut connection, mut lines) = (connect(addr), String::new());
        loop {
            let number = next.fetch_add(1, Relaxed);
            let due =
                rate.map_or(start.elapsed(), |rate| Duration::from_secs_f64(number as f64 / rate));
            if due.max(start.elapsed()) >= length {
                return lines;
            }
            std::thread::sleep(due.saturating_sub(start.elapsed()));
            let reply = connection
                .as_mut()
                .ok()
                .and_then(|own| exchange(own, requests[number % requests.len()]).ok());
            let (status, stays) = reply.unwrap_or((0, false));
            lines += &format!(
                "{} {} {status}\n",
                due.as_secs_f64(),
                (start.elapsed() - due).as_secs_f64()
            );
            if !stays {
                connection = connect(addr);
            }
        }
    };
    std::thread::scope(|scope| {
        let threads = Vec::from_iter((0..connections).map(|_: usize| scope.spawn(send_all)));
        threads.into_iter().try_for_each(|own| {
            io::stdout().write_all(own.join().expect("it doesn't panic").as_bytes())
        })
    })?;
    Ok(())
}
