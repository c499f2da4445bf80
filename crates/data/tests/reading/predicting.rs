//! Data to predict, which has no label.

use super::*;

fn records(trained: &Data, column_names: &str, text: &str) -> u64 {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("new.csv"), text).unwrap();
    let settings = Settings { column_names: column_names.parse().unwrap(), ..Settings::default() };
    let (bad, notes) = (&mut BadRecords::new(0), &mut Notes::default());
    index(&[dir.path().into()], (&trained.schema, true), (&settings, bad), notes).unwrap().records()
}

#[test]
fn a_row_with_every_value_missing_is_predicted_unless_the_file_has_labels() {
    let trained = read("a,b,y\n1,u,0\n2,v,1\n", "");
    assert_eq!(records(&trained, "", "a,b\n1,u\n,\n\n  \n2,v\n"), 3);
    assert_eq!(records(&trained, "a,b,y", "1,u\n,\n2,v\n"), 3);
    assert_eq!(records(&trained, "", "a,b,y\n1,u,0\n,,\n2,v,\n"), 2);
    assert_eq!(records(&trained, "", "a,b,y\n1,u,\n,,\n2,v,\n"), 3);
}

#[test]
fn a_header_in_the_middle_of_a_file_is_no_record() {
    let trained = read("a,b,y\nt,u,0\nw,v,1\n", "");
    assert_eq!(records(&trained, "", &"a,b\n1,u\n2,v\n".repeat(2)), 4);
}

#[test]
fn a_model_of_one_feature_predicts_a_file_of_one_column() {
    let trained = read("h,y\na|b,0\nc,1\n", "features.h.pooling = 'sum'");
    assert_eq!(records(&trained, "", "h\na|b\nc|d\n\"\"\ne|f\n"), 4);
}

#[test]
fn a_blank_line_among_the_rows_of_one_column_is_refused() {
    let trained = read("x,y\n1.5,0\n2.5,1\n", "");
    assert_eq!(records(&trained, "", "\"x\"\r\n\"1.5\"\r\n\"\"\r\n2.5\r\n\r\n"), 3);
    let dir = tempfile::tempdir().unwrap();
    for (text, line) in [("x\n1.5\n\n2.5\n", ":3:"), ("x\r\n\r\n2.5\r\n", ":2:")] {
        std::fs::write(dir.path().join("new.csv"), text).unwrap();
        let (bad, notes) = (&mut BadRecords::new(0), &mut Notes::default());
        let reading = (&Settings::default(), bad);
        let indexed = index(&[dir.path().into()], (&trained.schema, true), reading, notes);
        assert_refused(indexed, &["new.csv", line, "blank line"]);
    }
}
