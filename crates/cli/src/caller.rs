//! Talks to the program that runs `gradhive train` for its user, which is Python's `gradhive.train`.
//!
//! Progress and evaluations go to standard output, a line of JSON each. The program answers each
//! evaluation with a line on standard input: `true` to stop the job there, or `false` to go on.

use std::io::Write;
use std::sync::mpsc::{self, Receiver, TryRecvError};

use gradhive_rpc::proto::{Evaluation, ProgressResponse, ReviewRequest};
use serde_json::json;

fn send(message: &serde_json::Value) {
    // A program that has gone doesn't stop the job.
    let _ = writeln!(std::io::stdout(), "{message}");
}

/// Tells the program how far the job is, with the same in words as `text`.
pub fn show_progress(progress: &ProgressResponse, text: &str) {
    let ProgressResponse { records_trained, records_total, .. } = progress;
    let own = json!({"done": records_trained, "total": records_total, "text": text});
    send(&json!({"progress": own}));
}

/// Shows the program each evaluation once, and remembers its answers for any master that asks again.
pub struct Reviews {
    answers: Receiver<bool>,
    /// The step of the evaluation that has been shown and not yet answered.
    asked: Option<u64>,
    so_far: ReviewRequest,
}

impl Reviews {
    pub fn start() -> Self {
        let (sender, answers) = mpsc::channel();
        std::thread::spawn(move || {
            let lines = std::io::stdin().lines().map_while(Result::ok);
            lines.map_while(|line| line.parse().ok()).try_for_each(|stops| sender.send(stops))
        });
        Self { answers, asked: None, so_far: ReviewRequest::default() }
    }

    /// What to tell the master now. `None` once the program has gone, so that the job stops waiting for
    /// it, and another program may take its place.
    pub fn request(&mut self) -> Option<ReviewRequest> {
        match self.answers.try_recv() {
            Ok(stops) => {
                self.so_far.seen_until = self.asked.take().unwrap_or(self.so_far.seen_until);
                self.so_far.stop_at = stops.then_some(self.so_far.seen_until);
            }
            Err(TryRecvError::Disconnected) => return None,
            Err(TryRecvError::Empty) => {}
        }
        Some(self.so_far)
    }

    /// Takes the evaluation that the master is held at.
    pub fn show(&mut self, Evaluation { model_version, metrics, .. }: Evaluation) {
        if self.asked.is_none() && model_version > self.so_far.seen_until {
            self.asked = Some(model_version);
            let own = json!({"step": model_version, "metrics": metrics});
            send(&json!({"evaluation": own}));
        }
    }
}
