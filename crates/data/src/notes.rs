//! What the user should be told about how files were read.

/// The first few remarks.
#[derive(Debug, Default)]
pub struct Notes {
    lines: Vec<String>,
    left_out: usize,
    always: Vec<String>,
}

impl Notes {
    pub(crate) fn add(&mut self, line: String) {
        const MOST: usize = 10;
        if self.lines.len() < MOST { self.lines.push(line) } else { self.left_out += 1 }
    }

    /// Adds a remark that is shown however many others there are.
    pub(crate) fn add_always(&mut self, line: String) {
        self.always.push(line);
    }

    pub(crate) fn merge(&mut self, other: Self) {
        other.lines.into_iter().for_each(|line| self.add(line));
        self.left_out += other.left_out;
        self.always.extend(other.always);
    }

    /// The first few notes, and a count of the rest.
    pub fn into_lines(mut self) -> Vec<String> {
        self.lines.extend((self.left_out > 0).then(|| format!("… and {} more", self.left_out)));
        [self.lines, self.always].concat()
    }
}
