//! The modules import each other only as the table in `docs/architecture.md` says.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use regex::Regex;
use walkdir::WalkDir;

use crate::support::repository;

/// Each module of the table, in its order, with the modules that it may import.
fn table() -> Vec<(String, BTreeSet<String>)> {
    let page = fs::read_to_string(repository("docs/architecture.md")).unwrap();
    let section = page
        .split("\n## ")
        .find(|section| section.starts_with("Modules"))
        .unwrap();
    let name = Regex::new(r"`(\w+)`").unwrap();
    let names = |cell: &str| -> BTreeSet<_> {
        name.captures_iter(cell)
            .map(|found| found[1].to_owned())
            .collect()
    };
    let mut modules = Vec::new();
    for row in section.lines().filter(|line| line.starts_with("| `")) {
        let cells: Vec<_> = row.split('|').collect();
        modules.extend(
            names(cells[1])
                .into_iter()
                .map(|module| (module, names(cells[3]))),
        );
    }
    modules
}

/// The modules that each module of `src/` names, outside its tests.
fn imports() -> BTreeMap<String, BTreeSet<String>> {
    let root = repository("src");
    let path = Regex::new(r"\bcrate::(\w+|\{)").unwrap();
    let mut imports = BTreeMap::<String, BTreeSet<String>>::new();
    for file in WalkDir::new(&root)
        .into_iter()
        .map(|entry| entry.unwrap().into_path())
    {
        let relative = file.strip_prefix(&root).unwrap().to_str().unwrap();
        if !relative.ends_with(".rs")
            || relative.contains("tests")
            || ["lib.rs", "main.rs"].contains(&relative)
        {
            continue;
        }
        let module = relative.split(['/', '.']).next().unwrap();
        let source = fs::read_to_string(&file).unwrap();
        let code = source.split("#[cfg(test)]").next().unwrap();
        let lines = code
            .lines()
            .filter(|line| !line.trim_start().starts_with("//"));
        let named = lines
            .flat_map(|line| path.captures_iter(line))
            .map(|found| found[1].to_owned());
        imports
            .entry(module.to_owned())
            .or_default()
            .extend(named.filter(|name| name != module));
    }
    imports
}

#[test]
fn every_import_is_in_the_table_and_runs_one_way() {
    let table = table();
    for (position, (module, allowed)) in table.iter().enumerate() {
        let above = table[..=position]
            .iter()
            .find(|(other, _)| allowed.contains(other));
        assert_eq!(above, None, "the table lets {module} import upwards");
    }
    for (module, imported) in imports() {
        let Some((_, allowed)) = table.iter().find(|(listed, _)| *listed == module) else {
            panic!("{module} is not in the table");
        };
        let forbidden: Vec<_> = imported.difference(allowed).collect();
        assert!(forbidden.is_empty(), "{module} imports {forbidden:?}");
    }
}
