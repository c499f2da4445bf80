//! What the quotes of a CSV file mean, where the library would accept either meaning.

/// Whether `text` writes a quote inside a field as `\"`, as Spark does, and not as `""`.
pub(super) fn has_backslash_escapes(text: &[u8], separator: u8) -> bool {
    memchr::memmem::find(text, br#"\""#).is_some()
        && !is_well_quoted(text, separator, false)
        && is_well_quoted(text, separator, true)
}

/// Whether each field that has a quote opens with one, and ends with the quote that closes it.
fn is_well_quoted(text: &[u8], separator: u8, has_backslashes: bool) -> bool {
    #[derive(Clone, Copy, PartialEq)]
    enum State {
        Start,
        Plain,
        Quoted,
        Escaped,
        Closed,
    }
    use State::*;
    let end = text.iter().try_fold(Start, |state, &byte| match (state, byte) {
        (Quoted, b'\\') if has_backslashes => Some(Escaped),
        (Quoted, b'"') => Some(Closed),
        (Quoted | Escaped, _) | (Start, b'"') => Some(Quoted),
        (_, b'\r' | b'\n') => Some(Start),
        _ if byte == separator => Some(Start),
        (Closed, b'"') if !has_backslashes => Some(Quoted),
        (Closed, b' ') => Some(Closed),
        (Closed, _) | (Plain, b'"') => None,
        _ => Some(Plain),
    });
    end.is_some_and(|state| state != Quoted && state != Escaped)
}

/// Whether a quoted field runs over a line end, and then goes on after its closing quote. The library
/// allows that, but it is what two stray quotes in different rows look like.
pub(super) fn swallows_rows(mut record: &[u8], separator: u8) -> bool {
    let ends_field = |&byte: &u8| byte == separator || byte == b'\r' || byte == b'\n';
    while !record.is_empty() {
        let (mut quoted, mut multiline) = (record[0] == b'"', false);
        record = &record[usize::from(quoted)..];
        while quoted {
            let inside = record.iter().take_while(|&&byte| byte != b'"').count();
            multiline |= record[..inside].iter().any(|byte| b"\r\n".contains(byte));
            quoted = record.get(inside + 1) == Some(&b'"');
            record = record.get(inside + 1 + usize::from(quoted)..).unwrap_or_default();
        }
        let rest = record.iter().take_while(|byte| !ends_field(byte)).count();
        if multiline && !record[..rest].trim_ascii().is_empty() {
            return true;
        }
        record = record.get(rest + 1..).unwrap_or_default();
    }
    false
}

/// Whether a record of a TSV file runs over several lines that each have a field for every column.
/// Many programs write TSV with no quoting, and hardly any text has tabs in just those numbers.
pub(super) fn are_whole_rows(record: &[u8], columns: usize) -> bool {
    let lines = || record.split(|byte| b"\r\n".contains(byte)).filter(|line| !line.is_empty());
    let is_whole = |line: &[u8]| line.split(|&byte| byte == b'\t').count() == columns;
    columns > 1 && lines().count() > 1 && lines().all(is_whole)
}
