//! The code's layout: no import cycle inside a crate, and the dependencies that ARCHITECTURE.md states.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use gradhive_tests::in_repo;

/// For each module or crate, those that it uses directly.
type Graph = BTreeMap<String, BTreeSet<String>>;

/// All that `start` uses, directly or not. It is among them only if it is in a cycle.
fn reachable<'a>(graph: &'a Graph, start: &'a str) -> BTreeSet<&'a str> {
    let (mut found, mut waiting) = (BTreeSet::new(), vec![start]);
    while let Some(node) = waiting.pop() {
        let used = graph.get(node).into_iter().flatten().map(String::as_str);
        waiting.extend(used.filter(|next| found.insert(*next)));
    }
    found
}

/// Each edge that is part of a cycle, as `from -> to`.
fn edges_in_cycles(graph: &Graph) -> Vec<String> {
    let edges = graph.iter().flat_map(|(from, used)| used.iter().map(move |to| (from, to)));
    edges
        .filter(|(from, to)| reachable(graph, to).contains(from.as_str()))
        .map(|(from, to)| format!("{from} -> {to}"))
        .collect()
}

/// The length of the comment, string or character that `text` begins with, if it begins with one.
fn comment_or_literal(text: &str) -> Option<usize> {
    let through = |from: usize, end: &str| Some(from + text[from..].find(end)? + end.len());
    if let Some(raw) = ["r", "br", "cr"].iter().find_map(|prefix| text.strip_prefix(prefix)) {
        let hashes = &raw[..raw.find(|c| c != '#')?];
        let body = raw[hashes.len()..].strip_prefix('"')?;
        return through(text.len() - body.len(), &format!("\"{hashes}"));
    }
    let mut chars = text.char_indices();
    match (chars.next()?.1, chars.clone().next()?.1) {
        ('/', '/') => through(2, "\n").or(Some(text.len())),
        ('/', '*') => through(2, "*/"),
        ('\'', '\\') => through(3, "'"),
        // Without the closing quote it is a lifetime.
        ('\'', _) => chars.nth(1).filter(|&(_, c)| c == '\'').map(|(at, _)| at + 1),
        ('"', _) => loop {
            match chars.next()? {
                (at, '"') => return Some(at + 1),
                (_, '\\') => _ = chars.next(),
                _ => {}
            }
        },
        _ => None,
    }
}

/// The words and punctuation of Rust source, without comments, literals and `#[cfg(test)]` items.
fn tokens(mut text: &str) -> Vec<&str> {
    const TEST_ONLY: [&str; 7] = ["#", "[", "cfg", "(", "test", ")", "]"];
    let mut all = Vec::new();
    while let Some(first) = text.chars().next() {
        let word = text.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(text.len());
        let length = comment_or_literal(text).unwrap_or_else(|| {
            let length = if text.starts_with("::") { 2 } else { word.max(first.len_utf8()) };
            all.extend((!first.is_whitespace()).then_some(&text[..length]));
            length
        });
        text = &text[length..];
    }
    while let Some(start) = all.windows(TEST_ONLY.len()).position(|window| window == TEST_ONLY) {
        let mut depth = 0;
        let length = all[start..].iter().position(|&token| {
            depth += nesting(token);
            depth < 0 || (depth == 0 && [";", "}"].contains(&token))
        });
        let end = start + length.expect("the item ends");
        // A field or a variant has no end of its own, and the bracket after it must stay.
        all.drain(start..end + usize::from(depth == 0));
    }
    all
}

fn nesting(token: &str) -> i32 {
    i32::from(["{", "(", "["].contains(&token)) - i32::from(["}", ")", "]"].contains(&token))
}

/// The first name of each path in what follows a `::`: `a` and `c` for `{a::b, c}`.
fn first_names<'a>(tokens: &[&'a str]) -> Vec<&'a str> {
    if tokens[0] != "{" {
        return vec![tokens[0]];
    }
    let (mut names, mut depth) = (Vec::new(), 0);
    for pair in tokens.windows(2) {
        depth += nesting(pair[0]);
        match (depth, pair[0]) {
            (0, _) => break,
            (1, "{" | ",") => names.push(pair[1]),
            _ => {}
        }
    }
    names
}

/// The names that the module at `path`, such as `format/libsvm`, and those inside it take from the
/// crate's root. `read` gives a file's text by its path below `src`.
fn names_from_root(path: &str, read: &dyn Fn(&str) -> Option<String>) -> BTreeSet<String> {
    let text = read(&format!("{path}.rs")).or_else(|| read(&format!("{path}/mod.rs")));
    let text = text.unwrap_or_else(|| panic!("the module {path} has no file"));
    let (tokens, mut names) = (tokens(&text), BTreeSet::new());
    let up_to_root = ["super", "::"].repeat(path.split('/').count());
    for at in 0..tokens.len() {
        let after_root = match &tokens[at..] {
            ["mod", inner, ";", ..] => {
                names.extend(names_from_root(&format!("{path}/{inner}"), read));
                None
            }
            ["crate", "::", rest @ ..] => Some(rest),
            rest => rest.strip_prefix(&up_to_root[..]),
        };
        names.extend(after_root.into_iter().flat_map(first_names).map(str::to_owned));
    }
    names
}

/// Which of a crate's top-level modules use which.
fn module_graph(read: &dyn Fn(&str) -> Option<String>) -> Graph {
    let root = read("lib.rs").or_else(|| read("main.rs")).expect("a crate has a root");
    let tokens = tokens(&root);
    let declared = tokens.windows(3).filter(|three| three[0] == "mod" && three[2] == ";");
    let modules = Vec::from_iter(declared.map(|three| three[1]));
    // The module that each of the root's names comes from.
    let mut homes = BTreeMap::from_iter(modules.iter().map(|&module| (module, module)));
    for statement in tokens.split(|&token| token == ";") {
        let Some(at) = statement.iter().position(|&token| token == "use") else { continue };
        if let ["crate" | "self", "::", module, rest @ ..] | [module, rest @ ..] =
            &statement[at + 1..]
            && modules.contains(module)
        {
            assert!(!rest.contains(&"*"), "list the names that the root takes from {module}");
            for name in rest.iter().filter(|token| token.starts_with(char::is_alphabetic)) {
                homes.entry(name).or_insert(module);
            }
        }
    }
    let used_by = |module: &str| {
        let names = names_from_root(module, read);
        let used = names.iter().filter_map(|name| homes.get(name.as_str()));
        used.filter(|&&other| other != module).map(|&other| other.to_owned()).collect()
    };
    modules.iter().map(|&module| (module.to_owned(), used_by(module))).collect()
}

/// Each folder of `crates/`, and `model_zoo`, as paths from the repository's root.
fn crate_folders() -> Vec<String> {
    let names = fs::read_dir(in_repo("crates")).unwrap().map(|entry| entry.unwrap().file_name());
    let folders = names.map(|name| format!("crates/{}", name.display()));
    let folders = folders.filter(|folder| in_repo(folder).join("Cargo.toml").exists());
    folders.chain(["model_zoo".to_owned()]).collect()
}

/// The `gradhive-*` entries under `[dependencies]`, without that prefix.
fn dependencies(manifest: &Path) -> BTreeSet<String> {
    let text = fs::read_to_string(manifest).unwrap();
    let section = text.lines().skip_while(|line| *line != "[dependencies]").skip(1);
    section
        .take_while(|line| !line.starts_with('['))
        .filter_map(|line| line.strip_prefix("gradhive-")?.split(['.', ' ', '=']).next())
        .map(str::to_owned)
        .collect()
}

/// The third cell of the row of ARCHITECTURE.md's table that begins with `folder`.
fn stated_dependencies(architecture: &str, folder: &str) -> Option<BTreeSet<String>> {
    let start = format!("| `{folder}` |");
    let row = architecture.lines().find_map(|line| line.strip_prefix(&start))?;
    let names = row.split('|').nth(1)?.split(',').map(str::trim);
    Some(names.filter(|name| *name != "nothing").map(str::to_owned).collect())
}

#[test]
fn no_crate_has_an_import_cycle_between_its_top_level_modules() {
    let mut cycles = Vec::new();
    for folder in crate_folders() {
        let src = in_repo(&folder).join("src");
        let graph = module_graph(&|file| fs::read_to_string(src.join(file)).ok());
        assert!(!graph.is_empty(), "no module was found in {folder}");
        cycles.extend(edges_in_cycles(&graph).iter().map(|edge| format!("{folder}: {edge}")));
    }
    assert!(
        cycles.is_empty(),
        "these imports form cycles; move what the modules share to one that both can import:\n{}",
        cycles.join("\n")
    );
}

#[test]
fn a_cycle_is_found_through_re_exports_but_not_through_comments_strings_or_tests() {
    let files = BTreeMap::from([
        ("lib.rs", "mod a; mod b; pub mod c; mod d; #[cfg(test)] mod e; pub use b::{One, Two};"),
        ("a.rs", "#[cfg(test)] mod tests { fn f() {} } use crate::{d::{x, c}, Two};"),
        ("b/mod.rs", "mod inner; use super::d;"),
        ("b/inner.rs", "use super::a; fn f<'a>() { g('\"'); super::super::c::f() }"),
        ("c.rs", "fn f() { crate::a::f() }"),
        (
            "d.rs",
            "// crate::a\n const A: [&str; 2] = [\"\\\" crate::a\", r#\"\" crate::a\"#]; \
             #[cfg(test)] mod tests { use crate::a; }",
        ),
    ]);
    let graph = module_graph(&|file| files.get(file).map(|&text| text.to_owned()));
    assert_eq!(edges_in_cycles(&graph), ["a -> b", "b -> c", "c -> a"]);
}

#[test]
fn each_crate_has_the_dependencies_that_the_architecture_page_states() {
    let architecture = fs::read_to_string(in_repo("ARCHITECTURE.md")).unwrap();
    let mut graph = Graph::new();
    for folder in crate_folders() {
        let actual = dependencies(&in_repo(&folder).join("Cargo.toml"));
        assert_eq!(
            stated_dependencies(&architecture, &folder).as_ref(),
            Some(&actual),
            "the row for {folder} in ARCHITECTURE.md (left) differs from its Cargo.toml (right)"
        );
        graph.insert(folder.trim_start_matches("crates/").to_owned(), actual);
    }
    let linked = reachable(&graph, "ps");
    assert!(linked.contains("params"), "the server's dependencies were not read");
    assert!(!linked.contains("data"), "a server must link no data reader, but it links {linked:?}");
}
