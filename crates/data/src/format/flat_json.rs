//! A quick way through the usual line of JSON Lines: one object, whose values are all plain.
//!
//! It takes less than half of `serde_json`'s time. It gives up on anything else, even if that is sound,
//! so what is accepted and what an error says are still that library's to decide.

use crate::value::Value;

/// Calls `visit` on each key of `line` and its value. `None` if it, or `visit`, gives up.
#[inline]
pub(super) fn each_field<'a>(
    line: &'a str,
    mut visit: impl FnMut(&'a str, Value<'a>) -> Option<()>,
) -> Option<()> {
    let mut rest = Rest { line, at: 0 };
    rest.take_mark(b'{')?;
    loop {
        rest.take_mark(b'"')?;
        let key = rest.take_text()?;
        rest.take_mark(b':')?;
        visit(key, rest.take_value()?)?;
        if rest.take_mark(b',').is_none() {
            return rest.take_mark(b'}').filter(|()| rest.at == line.len());
        }
    }
}

struct Rest<'a> {
    line: &'a str,
    at: usize,
}

impl<'a> Rest<'a> {
    /// 0 at the end.
    #[inline(always)]
    fn peek(&self) -> u8 {
        self.line.as_bytes().get(self.at).copied().unwrap_or(0)
    }

    #[inline(always)]
    fn take_if(&mut self, is_wanted: impl Fn(u8) -> bool) -> bool {
        let is_taken = is_wanted(self.peek());
        if is_taken {
            self.at += 1;
        }
        is_taken
    }

    /// After any spaces.
    #[inline(always)]
    fn take_mark(&mut self, mark: u8) -> Option<()> {
        while self.take_if(|byte| byte == b' ') {}
        self.take_if(|byte| byte == mark).then_some(())
    }

    /// A string with no escapes, from after its first quote.
    #[inline(always)]
    fn take_text(&mut self) -> Option<&'a str> {
        let start = self.at;
        while self.take_if(|byte| byte >= b' ' && byte != b'"' && byte != b'\\') {}
        let text = self.line.get(start..self.at)?;
        self.take_if(|byte| byte == b'"').then_some(text)
    }

    /// At least one.
    #[inline(always)]
    fn take_digits(&mut self) -> Option<()> {
        let start = self.at;
        while self.take_if(|byte| byte.is_ascii_digit()) {}
        (self.at > start).then_some(())
    }

    #[inline(always)]
    fn take_value(&mut self) -> Option<Value<'a>> {
        if self.take_mark(b'"').is_some() {
            return Some(Value::Text(self.take_text()?.as_bytes()));
        }
        let (start, all) = (self.at, self.line.as_bytes());
        if self.peek().is_ascii_lowercase() {
            while self.take_if(|byte| byte.is_ascii_lowercase()) {}
            return match &all[start..self.at] {
                b"null" => Some(Value::Missing),
                truth @ (b"true" | b"false") => Some(Value::Text(truth)),
                _ => None,
            };
        }
        self.take_if(|byte| byte == b'-');
        if !self.take_if(|byte| byte == b'0') {
            self.take_digits()?;
        }
        if self.take_if(|byte| byte == b'.') {
            self.take_digits()?;
        }
        if self.take_if(|byte| matches!(byte, b'e' | b'E')) {
            self.take_if(|byte| matches!(byte, b'+' | b'-'));
            self.take_digits()?;
        }
        Some(Value::Numeral(&all[start..self.at]))
    }
}

#[cfg(test)]
mod tests {
    use gradhive_core::random::{Purpose, Rng};

    use super::*;
    use crate::format::jsonl::{fields, pack};

    const LINE: &str = r#"{"a": 10, "é":"x y" ,"c" : -0.50e+3,"d":null,"":true, "f":0}"#;
    const EDITS: [&str; 16] =
        ["", " ", "\t", "\"", "\\", ",", ":", "{", "}", "[", "0", "-", ".", "e", "\0", "é"];

    #[test]
    fn whatever_it_accepts_the_library_reads_in_the_same_way() {
        let mut accepted = 0;
        for seed in 0..30_000 {
            let mut rng = Rng::new(seed, Purpose::Minibatch, &[]);
            let mut pieces = Vec::from_iter(LINE.chars().map(String::from));
            for _ in 0..rng.below(3) {
                let (at, edit) = (rng.below(pieces.len()), EDITS[rng.below(EDITS.len())]);
                if rng.below(2) == 0 { pieces[at] = edit.into() } else { pieces[at] += edit }
            }
            let (line, mut found) = (pieces.concat(), Vec::new());
            let read = each_field(&line, |key, value| {
                let mut packed = Vec::new();
                value.pack(&mut packed);
                found.push((key.to_owned(), packed));
                Some(())
            });
            if read.is_some() {
                let expected =
                    fields(line.as_bytes()).expect(&line).into_iter().map(|(key, json)| {
                        let mut packed = Vec::new();
                        pack(json.get(), 0, &mut packed).unwrap();
                        (key.0.into_owned(), packed)
                    });
                assert!(expected.eq(found), "{line}");
                accepted += 1;
            }
        }
        assert!((11_000..20_000).contains(&accepted), "{accepted}");
    }
}
