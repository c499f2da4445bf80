//! Numbers as people write them: with a decimal point or a decimal comma, and thousands marks.

use gradhive_core::settings::DecimalMark;

/// Never a decimal mark, so they group digits in any file.
const OTHER_THOUSANDS_MARKS: [char; 6] = [' ', '\u{a0}', '\u{202f}', '\u{2009}', '\'', '\u{2019}'];
const MINUS_SIGN: char = '\u{2212}';

/// `text` with a decimal point and no thousands marks, if it is a number whose decimal mark is `mark`.
pub(crate) fn plain_number(text: &[u8], mark: DecimalMark) -> Option<String> {
    let (decimal, thousands) = match mark {
        DecimalMark::Point => ('.', ','),
        DecimalMark::Comma => (',', '.'),
    };
    let text = str::from_utf8(text).ok()?;
    let (sign, unsigned) = split_sign(text);
    if !unsigned.starts_with(|c: char| c.is_ascii_digit() || c == decimal) {
        return None;
    }
    let (whole, fraction) = unsigned.split_at(unsigned.find(decimal).unwrap_or(unsigned.len()));
    let groups: Vec<&str> =
        whole.split(|c| c == thousands || OTHER_THOUSANDS_MARKS.contains(&c)).collect();
    let plain = sign.to_owned() + &groups.concat() + &fraction.replacen(decimal, ".", 1);
    (is_grouped_rightly(&groups, mark) && plain.parse::<f64>().is_ok()).then_some(plain)
}

/// Accountants write a negative number as `(12.50)`, and some of their programs as `12.50-`.
fn split_sign(text: &str) -> (&'static str, &str) {
    let in_brackets = || text.strip_prefix('(')?.strip_suffix(')');
    match text.strip_prefix(['-', MINUS_SIGN]).or(text.strip_suffix('-')).or_else(in_brackets) {
        Some(unsigned) => ("-", unsigned),
        None => text.strip_prefix('+').map_or(("", text), |unsigned| ("+", unsigned)),
    }
}

/// Groups have three digits. In India, all but the last have two, as in `12,34,567`.
fn is_grouped_rightly(groups: &[&str], mark: DecimalMark) -> bool {
    let [first, middle @ .., last] = groups else { return true };
    let has_size = |size: usize| first.len() <= size && middle.iter().all(|g| g.len() == size);
    groups.iter().all(|group| group.bytes().all(|byte| byte.is_ascii_digit()))
        && !first.is_empty()
        && !first.starts_with('0')
        && last.len() == 3
        && (has_size(3) || (mark == DecimalMark::Point && has_size(2)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_has_a_reading_for_each_mark_that_it_could_have() {
        for (text, with_point, with_comma) in [
            ("1.5", Some("1.5"), None),
            ("-0,125", None, Some("-0.125")),
            ("1.234", Some("1.234"), Some("1234")),
            ("1,234", Some("1234"), Some("1.234")),
            ("1,234.5", Some("1234.5"), None),
            ("1.234.567", None, Some("1234567")),
            ("12,34,567", Some("1234567"), None),
            ("\u{2212}1\u{a0}234,5", None, Some("-1234.5")),
            ("1'234", Some("1234"), Some("1234")),
            ("1,5e-05", None, Some("1.5e-05")),
            ("(1,234.50)", Some("-1234.50"), None),
            ("12,5-", None, Some("-12.5")),
            ("1,2,3", None, None),
            ("1 2", None, None),
            ("inf", None, None),
        ] {
            let found = [DecimalMark::Point, DecimalMark::Comma]
                .map(|mark| plain_number(text.as_bytes(), mark));
            assert_eq!(
                [found[0].as_deref(), found[1].as_deref()],
                [with_point, with_comma],
                "{text}"
            );
        }
    }
}
