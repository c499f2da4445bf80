//! The pairs of label values that say which of them is positive. All are in lower case here.

/// Negative, and then positive.
const USUAL: [[&str; 2]; 8] = [
    ["0", "1"],
    ["-1", "1"],
    ["false", "true"],
    ["f", "t"],
    ["no", "yes"],
    ["n", "y"],
    ["negative", "positive"],
    ["neg", "pos"],
];
const NEGATIONS: [&str; 3] = ["no", "not", "non"];
const BELOW_AND_ABOVE: [[&str; 2]; 2] = [["<=", ">"], ["<", ">="]];

/// The other value of a usual pair, for data that shows only one.
pub(super) fn partner(value: &str) -> Option<&'static str> {
    let pair = USUAL.iter().find(|pair| pair.contains(&value))?;
    Some(pair[usize::from(pair[0] == value)])
}

/// Whether the two values themselves say that they are the negative one and the positive one.
pub(super) fn are_in_order(negative: &str, positive: &str) -> bool {
    let joined = |value: &str| value.replace([' ', '_', '-'], "");
    let (without, with) = (joined(negative), joined(positive));
    let is_threshold = |[below, above]: &[&str; 2]| {
        without.strip_prefix(below).is_some_and(|rest| Some(rest) == with.strip_prefix(above))
    };
    USUAL.contains(&[negative, positive])
        || NEGATIONS.iter().any(|negation| without.strip_prefix(negation) == Some(&with))
        || BELOW_AND_ABOVE.iter().any(is_threshold)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_pair_that_names_its_positive_side_has_an_order() {
        for pair in [
            "0/1",
            "no/yes",
            "no_click/click",
            "not fraud/fraud",
            "non-spam/spam",
            "not_late_fee/late fee",
            "<=50k/>50k",
            "< 5/>= 5",
        ] {
            let (negative, positive) = pair.split_once('/').unwrap();
            assert!(
                are_in_order(negative, positive) && !are_in_order(positive, negative),
                "{pair}"
            );
        }
        for pair in ["1/2", "churn/stay", "f/m", "bad/good", "<=50k/>60k", "normal/abnormal"] {
            let (a, b) = pair.split_once('/').unwrap();
            assert!(!are_in_order(a, b) && !are_in_order(b, a), "{pair}");
        }
    }
}
