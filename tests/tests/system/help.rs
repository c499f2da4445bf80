//! `--help` and completions.

use gradhive_tests::Sandbox;

#[test]
fn each_help_fits_a_screen_and_the_topics_hold_every_flag() {
    let sandbox = Sandbox::default();
    let help = |line: &str| sandbox.run(&format!("COLUMNS=80 {line}")).expect(0, "").stdout;
    let commands = [
        "",
        "train",
        "evaluate",
        "predict",
        "serve",
        "inspect",
        "status",
        "dashboard",
        "logs",
        "scale",
        "publish",
        "stop",
        "run",
        "join",
        "zoo",
        "zoo check",
    ];
    for command in commands {
        let text = help(&format!("gradhive {command} --help"));
        assert!(
            text.lines().count() <= 24 && text.lines().all(|line| line.chars().count() <= 80),
            "{text}"
        );
        assert!(command == "zoo check" || text.contains("Examples:\n  gradhive "), "{text}");
    }
    assert_eq!(help("gradhive help train"), help("gradhive train job.toml -h"));

    let flags = |text: &str| {
        let named = text
            .lines()
            .filter(|line| line.trim_start().starts_with('-') && !line.starts_with("       "));
        let mut flags =
            Vec::from_iter(named.map(|line| {
                line.split("--").nth(1).unwrap().split(' ').next().unwrap().to_owned()
            }));
        flags.sort();
        flags
    };
    let short = help("gradhive train --help");
    let topics = short
        .split("one of")
        .nth(1)
        .unwrap()
        .split(',')
        .map(str::trim)
        .filter(|&topic| topic != "all");
    let by_topic =
        String::from_iter(topics.map(|topic| help(&format!("gradhive train --help {topic}"))));
    assert_eq!(flags(&by_topic), flags(&help("gradhive train --help=all")));
    assert!(flags(&by_topic).len() > 90);
    sandbox.run("gradhive train --help=kubernets").expect(2, "did you mean `kubernetes`");
}

#[test]
fn bash_completes_commands_flags_and_values() {
    let sandbox = Sandbox::default();
    let script = sandbox.run("gradhive completions bash").expect(0, "").stdout;
    let ask = r#"COMP_WORDS=(gradhive "$@"); COMP_CWORD=$#
                 _gradhive gradhive "${COMP_WORDS[$#]}" "${COMP_WORDS[$#-1]}"; echo "${COMPREPLY[*]}""#;
    sandbox.write("complete", script + ask);
    for (typed, offered) in [
        ("s", "scale serve status stop"),
        ("train --tensorboard-l", "--tensorboard-linger"),
        ("train --log-format j", "json"),
    ] {
        let found = sandbox.run(&format!("/bin/bash complete {typed}")).expect(0, "").stdout;
        let mut words = Vec::from_iter(found.split_whitespace());
        words.sort();
        assert_eq!(words.join(" "), offered);
    }
}
