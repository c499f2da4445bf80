//! What a label's values say of its kind, its classes and its scale.

use gradhive_model::LabelKind;

use super::*;

fn labelled(values: &str, job: &str) -> Result<Data> {
    let rows: String = values.split('/').map(|value| format!("a,{value}\n")).collect();
    try_read(&format!("x,y\n{rows}"), job)
}

#[test]
fn a_label_is_binary_multiclass_or_regression_by_its_values() {
    use LabelKind::*;
    for (values, job, kind, expected) in [
        ("-1 1 -1 1", "", Binary, [0.0, 1.0, 0.0, 1.0]),
        ("Yes no yes. NO", "", Binary, [1.0, 0.0, 1.0, 0.0]),
        ("1 1 1 1", "", Binary, [1.0; 4]),
        ("ok bad ok bad", "positive_label = 'bad'", Binary, [0.0, 1.0, 0.0, 1.0]),
        ("3 0 2 1", "", Multiclass, [3.0, 0.0, 2.0, 1.0]),
        ("dog cat ant bee", "", Multiclass, [3.0, 2.0, 0.0, 1.0]),
        ("10 9 2.5 4", "", Regression, [10.0, 9.0, 2.5, 4.0]),
        ("10 9 2 4", "label_type = 'multiclass'", Multiclass, [3.0, 2.0, 0.0, 1.0]),
    ] {
        let rows: String = values.split(' ').map(|value| format!("a,{value}\n")).collect();
        let data = read(&format!("x,y\n{rows}"), job);
        assert_eq!(
            (data.schema.label().kind, data.batch(0).labels()),
            (kind, &expected[..]),
            "{values}"
        );
    }
}

#[test]
fn a_pair_that_names_its_positive_side_needs_no_flag() {
    for pair in
        ["click/no_click", "Fraud/not fraud", "spam/Non-Spam", ">50K/<=50K", "True/False", "Y/N"]
    {
        let data = labelled(pair, "").unwrap();
        assert_eq!(data.batch(0).labels(), [1.0, 0.0], "{pair}");
        assert!(pair.starts_with(&data.schema.label().classes[1]), "{pair}");
    }
    let scored = labelled("0/1", "").unwrap().scored("x,y\na,True\na,FALSE\n", "").unwrap();
    assert_eq!(scored.labels(), [1.0, 0.0]);
}

#[test]
fn what_the_values_leave_open_is_refused_until_a_flag_settles_it() {
    for pair in ["churn/stay", "1/2", "F/M"] {
        assert_refused(labelled(pair, ""), &["a.csv", "--positive-label"]);
    }
    assert_eq!(
        labelled("churn/stay", "positive_label = 'Churn'").unwrap().batch(0).labels(),
        [1.0, 0.0]
    );
    for values in ["1/2/3/4/5", "1.0/2.0/4.0/5.0", "1/2/5/5/1/2"] {
        assert_refused(labelled(values, ""), &["from 1 to 5", "--label-type"]);
    }
    assert_eq!(labelled("7/20/300/4000", "").unwrap().schema.label().kind, LabelKind::Regression);
}

#[test]
fn classes_keep_the_commonest_spelling_in_the_data() {
    for (values, expected) in [
        ("U.S./Peru/UK/peru/Peru/UK/U.S.", "Peru/U.S./UK"),
        ("01/02/03/00", "00/01/02/03"),
        ("2.0/0.0/1.0/3.0", "0/1/2/3"),
        ("a/A/b/B/c/d/e/f/g/h/i/j/k", "A/B/a/b/c/d/e/f/g/h/i/j/k"),
    ] {
        let data = labelled(values, "").unwrap();
        assert_eq!(data.schema.label().classes.join("/"), expected);
        let first = &data.schema.label().classes[data.batch(0).labels()[0] as usize];
        assert!(values.starts_with(first), "{values}");
    }
}

#[test]
fn a_regression_label_has_its_scale_unless_the_job_declines() {
    let values = "100000/500000/100000/500000";
    let scale = |job: &str| labelled(values, job).unwrap().schema.label().scale;
    assert_eq!(scale("label_type = 'regression'"), Some((300_000.0, 200_000.0)));
    assert_eq!(scale("labels.y = { label_type = 'regression', transform = 'none' }"), None);
}

#[test]
fn a_few_whole_numbers_that_recur_may_be_classes_wherever_they_lie() {
    for values in ["0/1/2/4", "200/404/500", "-1/0/1"] {
        let rows = [values; 10].join("/");
        assert_refused(labelled(&rows, ""), &["may be classes", "--label-type"]);
        let label = labelled(&rows, "label_type = 'multiclass'").unwrap().schema.label().clone();
        assert_eq!(label.classes.join("/"), values);
    }
}

#[test]
fn two_classes_that_are_one_number_are_refused_unless_two_files_spell_it_so() {
    let job = "label_type = 'multiclass'";
    assert_refused(labelled("1.1/1.10/1.2/2.1", job), &["a.csv", "`1.1` and `1.10`"]);
    let files = [("a.csv", &b"x,y\na,0.5\na,1.5\n"[..]), ("b.csv", b"x,y\na,0.50\na,2.50\n")];
    assert_eq!(open(&files, job).unwrap().schema.label().classes, ["0.5", "1.5", "2.5"]);
}

#[test]
fn a_regressions_outlier_is_refused_by_its_line_but_a_long_tail_is_not() {
    let joined = |rows: u32, value: fn(f64) -> f64| {
        Vec::from_iter((0..rows).map(|row| value(row.into()).to_string())).join("/")
    };
    // The second has more values than are counted one by one.
    for rows in [400, 120_000] {
        let values = joined(rows, |row| row / 8.0) + "/2147483647";
        let line = format!("{}", rows + 2);
        assert_refused(labelled(&values, ""), &[&line, "2147483647", "--label-type regression"]);
        let (mean, _) =
            labelled(&values, "max_bad_records = 1").unwrap().schema.label().scale.unwrap();
        assert!((mean - rows as f32 / 16.0).abs() < 0.1, "{mean}");
        labelled(&values, "label_type = 'regression'").unwrap();
        labelled(&joined(rows, |row| (row / 8.0).powi(if row < 1e5 { 1 } else { 2 })), "").unwrap();
    }
    labelled(&("0/".repeat(500) + "19.99/45.5/250/7.25/0.5/80/12.5"), "").unwrap();
}

#[test]
fn a_regression_whose_differences_float32_would_lose_is_refused() {
    let times = |step: u64| {
        Vec::from_iter((0..100).map(|row| (1_700_000_000 + step * row).to_string())).join("/")
    };
    for job in ["", "label_type = 'regression'"] {
        assert_refused(labelled(&times(3), job), &["a.csv", "subtract 1700000000"]);
        assert_eq!(
            labelled(&times(86_400), job).unwrap().schema.label().kind,
            LabelKind::Regression
        );
    }
}
