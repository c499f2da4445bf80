//! Turns a panic in a model's code, which is how `tch` reports a wrong shape, into an error.

use std::backtrace::Backtrace;
use std::cell::{Cell, RefCell};
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use crate::Result;

const MOST_FRAMES: usize = 10;

thread_local! {
    static IS_GUARDED: Cell<bool> = const { Cell::new(false) };
    /// Where the last guarded panic was.
    static PLACE: RefCell<String> = const { RefCell::new(String::new()) };
}

/// Runs `code`. A panic prints nothing: its message and backtrace are in the error.
pub fn guarded<T>(code: impl FnOnce() -> Result<T>) -> Result<T> {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let usual = panic::take_hook();
        panic::set_hook(Box::new(move |info| match info.location().filter(|_| IS_GUARDED.get()) {
            Some(place) => {
                let callers = own_frames(&Backtrace::force_capture().to_string());
                PLACE.set(format!("\n  at {place}{callers}"));
            }
            None => usual(info),
        }));
    });
    let was_guarded = IS_GUARDED.replace(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(code));
    IS_GUARDED.set(was_guarded);
    outcome.unwrap_or_else(|panic| Err((message(&*panic) + &PLACE.take()).into()))
}

/// Without the C++ stack that libtorch appends.
fn message(panic: &(dyn std::any::Any + Send)) -> String {
    let owned = panic.downcast_ref::<String>().map(String::as_str);
    let text = owned.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
    let cause = text.split("Exception raised from").next().unwrap_or(text);
    let cause = cause.split("\\nframe #").next().unwrap_or(cause);
    let cause = cause.rsplit("`Err` value: Torch(\"").next().unwrap_or(cause);
    format!("it panicked: {}", cause.trim_end_matches("\\n").trim_end())
}

/// The frames of a printed backtrace that are neither Rust's nor gradhive's.
fn own_frames(backtrace: &str) -> String {
    const OTHERS: [&str; 11] = [
        "std::",
        "core::",
        "alloc::",
        "_",
        "rust_",
        "unknown>",
        "start_thread",
        "clone",
        "gradhive_model::",
        "gradhive_torch::",
        "gradhive_worker::",
    ];
    let mut frames: Vec<(&str, Option<&str>)> = Vec::new();
    for line in backtrace.lines().map(str::trim) {
        match (line.strip_prefix("at "), frames.last_mut()) {
            (Some(place), Some(frame)) => frame.1 = Some(place),
            _ => frames.push((line.split_once(": ").map_or(line, |(_, name)| name), None)),
        }
    }
    let is_own = |(name, place): &(&str, Option<&str>)| {
        *name != "main"
            && !OTHERS.iter().any(|other| name.trim_start_matches('<').starts_with(other))
            && !place.is_some_and(|file| file.contains("/library/") || file.contains("crates/"))
    };
    let shown = |(name, place): (&str, Option<&str>)| {
        format!("\n  in {name}{}", place.map_or(String::new(), |place| format!(", {place}")))
    };
    frames.into_iter().filter(is_own).take(MOST_FRAMES).map(shown).collect()
}
