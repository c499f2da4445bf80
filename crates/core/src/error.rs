//! The error that ends a command, and helpers for its wording.

use std::fmt::Display;

/// Whose fault an error is, which decides the exit status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// Bad usage or input: running the same command again fails the same way.
    Input,
    /// The job went wrong while it ran.
    Failed,
    /// `gradhive stop` ended the job.
    Stopped,
    /// This signal ended the job.
    Signal(u8),
}

/// A cause, worded for the user, with its remedy.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    /// Decides the exit status.
    pub kind: ErrorKind,
    /// The cause and the remedy.
    pub message: String,
}

/// A result whose error ends the command.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// Bad usage or input.
    pub fn input(message: impl Display) -> Self {
        Self { kind: ErrorKind::Input, message: message.to_string() }
    }

    /// A failure while running.
    pub fn failed(message: impl Display) -> Self {
        Self { kind: ErrorKind::Failed, message: message.to_string() }
    }

    /// The end of a job that was stopped, by `signal` or else by `gradhive stop`.
    pub fn stopped(signal: Option<u8>) -> Self {
        let by = match signal {
            None => "`gradhive stop`",
            Some(2) => "SIGINT",
            Some(_) => "SIGTERM",
        };
        let kind = signal.map_or(ErrorKind::Stopped, ErrorKind::Signal);
        Self { kind, message: format!("stopped by {by}") }
    }

    /// Says where the error happened.
    #[must_use]
    pub fn within(self, place: impl Display) -> Self {
        Self { kind: self.kind, message: format!("{place}: {}", self.message) }
    }

    /// The process's exit status.
    pub fn exit_code(&self) -> u8 {
        match self.kind {
            ErrorKind::Failed => 1,
            ErrorKind::Input => 2,
            ErrorKind::Stopped => 3,
            ErrorKind::Signal(number) => 128 + number,
        }
    }
}

/// As in "1 step" and "2 steps".
pub fn count(number: impl Into<u64>, noun: &str) -> String {
    let number = number.into();
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// A user's text in backticks, shortened, with control characters escaped.
pub fn quoted(text: &str) -> String {
    const MAX_CHARS: usize = 60;
    let mut out = String::from("`");
    for c in text.chars().take(MAX_CHARS) {
        if c.is_control() { out.extend(c.escape_default()) } else { out.push(c) }
    }
    if text.chars().nth(MAX_CHARS).is_some() {
        out.push('…');
    }
    out + "`"
}

/// Another process's words, shortened, with nothing that a terminal would act on.
pub fn printable(text: &str) -> String {
    const MAX_CHARS: usize = 2000;
    sanitize(&text.chars().take(MAX_CHARS).collect::<String>())
}

/// All of `text`, with nothing that a terminal would act on.
pub fn sanitize(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n', " ")
}

/// The error for a `what` called `name` that is not among `known`.
pub fn unknown_name(
    what: &str,
    name: &str,
    known: impl IntoIterator<Item = impl AsRef<str>>,
) -> Error {
    unknown_name_with_hint(what, name, known, "")
}

/// The same, ending with `hint` unless `name` looks like a misspelling.
pub fn unknown_name_with_hint(
    what: &str,
    name: &str,
    known: impl IntoIterator<Item = impl AsRef<str>>,
    hint: &str,
) -> Error {
    const MAX_LISTED: usize = 50;
    let known: Vec<String> = known.into_iter().map(|k| k.as_ref().to_owned()).collect();
    let counted = known.iter().find(|k| k.strip_prefix("num_") == Some(name));
    let remedy = match counted.or_else(|| near_miss(name, &known)) {
        _ if known.is_empty() => format!("there are none{hint}"),
        Some(k) => format!("did you mean {}?", quoted(k)),
        None => {
            let listed: Vec<String> = known.iter().take(MAX_LISTED).map(|k| quoted(k)).collect();
            let more = if known.len() > MAX_LISTED { ", …" } else { "" };
            format!("choose from {}{more}{hint}", listed.join(", "))
        }
    };
    Error::input(format!("unknown {what} {}; {remedy}", quoted(name)))
}

/// The one among `known` that `name` is, or looks like a misspelling of.
pub fn near_miss<'a, S: AsRef<str>>(name: &str, known: &'a [S]) -> Option<&'a S> {
    // The comparison takes time and memory for each pair of letters, and a request may hold any name.
    const MAX_COMPARED_CHARS: usize = 200;
    let start = String::from_iter(name.chars().take(MAX_COMPARED_CHARS)).to_lowercase();
    let distance = |k: &&S| strsim::damerau_levenshtein(&k.as_ref().to_lowercase(), &start);
    known.iter().min_by_key(distance).filter(|k| distance(k) <= (start.chars().count() / 3).max(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_near_miss_gets_a_suggestion_and_a_far_one_gets_the_list() {
        let message = |name| unknown_name("model", name, ["deepfm", "cnn"]).message;
        assert_eq!(message("DeepMF"), "unknown model `DeepMF`; did you mean `deepfm`?");
        assert_eq!(message("bert"), "unknown model `bert`; choose from `deepfm`, `cnn`");
        assert!(unknown_name("key", "epochs", ["num_epochs"]).message.ends_with("`num_epochs`?"));
    }

    #[test]
    fn terminal_escapes_are_shown_as_text() {
        assert_eq!(quoted("a\x1b[2J"), "`a\\u{1b}[2J`");
    }
}
