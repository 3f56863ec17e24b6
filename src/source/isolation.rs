//! Loads rule files so that a bad one holds back only its own domains.
//!
//! Files that share a domain, now or in their last good versions, form a group. A group's files come into
//! force together, or all stay as they were. So a domain is never half updated, and a file that is renamed
//! with a mistake in it still keeps its domain's old rules.
//!
//! A file that names a domain of another folder joins no group. It is held back alone.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::files::FileContents;
use super::owners::Owners;
use crate::rules::{Document, HeldBack, LoadOptions, Loaded, RuleSet};

/// Remembers the files in force from one load to the next.
#[derive(Default)]
pub struct IsolatingLoader {
    in_force: Vec<Document>,
    owners: Owners,
}

/// One path, as it is now and as it last loaded.
#[derive(Default)]
struct Versions<'a> {
    path: PathBuf,
    now: Option<&'a Document>,
    in_force: Option<&'a Document>,
    /// Why it cannot be read now.
    unreadable: Option<&'a str>,
}

#[derive(Default)]
struct Group<'a> {
    domains: BTreeSet<String>,
    files: Vec<Versions<'a>>,
}

impl IsolatingLoader {
    pub fn new(owners: Owners) -> Self {
        Self {
            in_force: Vec::new(),
            owners,
        }
    }
    /// Fails only for what belongs to no domain: a bad overlay, or a limit on all the rules together.
    pub fn load(&mut self, files: &FileContents, options: LoadOptions) -> anyhow::Result<Loaded> {
        let load = |rules: &[Document]| RuleSet::load(rules, files.overlay.as_ref(), options);
        let trespasses = self.trespasses(&files.rules, options);
        if files.unreadable.is_empty()
            && trespasses.is_empty()
            && let Ok(loaded) = load(&files.rules)
        {
            self.in_force = files.rules.to_vec();
            return Ok(loaded);
        }
        // A bad overlay would otherwise be blamed on every group.
        load(&[])?;

        let mut chosen = Vec::new();
        let mut held_back = HeldBack::default();
        let mut versions = self.versions(files);
        for file in &mut versions {
            if let Some(cause) = file.now.and_then(|now| trespasses.get(&*now.name)) {
                held_back.files.push(file.path.display().to_string());
                held_back.causes.push(cause.clone());
                // What it was before stays in force, unless that was a trespass too.
                let was_own =
                    |earlier: &&Document| self.trespass(earlier, &files.rules, options).is_none();
                let earlier = file.in_force.filter(was_own);
                if earlier.is_none() {
                    held_back.unnamed_domains.extend(
                        file.now
                            .into_iter()
                            .flat_map(|now| self.owners.patterns_of(Path::new(&now.name))),
                    );
                }
                (file.now, file.in_force) = (earlier, earlier);
            }
        }
        for group in groups(versions) {
            let now = in_order(group.files.iter().filter_map(|file| file.now));
            let cause = match group.files.iter().find_map(|file| file.unreadable) {
                Some(cause) => Some(cause.to_owned()),
                None => load(&now).err().map(|problems| problems.to_string()),
            };
            if let Some(cause) = cause {
                chosen.extend(group.files.iter().filter_map(|file| file.in_force));
                group.hold_back(&cause, &self.owners, &mut held_back);
            } else {
                chosen.extend(group.files.iter().filter_map(|file| file.now));
            }
        }
        let chosen = in_order(chosen.into_iter());
        let mut loaded = load(&chosen)?;
        loaded.rules.held_back = held_back;
        self.in_force = chosen;
        Ok(loaded)
    }

    /// For each file that names another folder's domain, a message that says so.
    fn trespasses<'a>(
        &self,
        files: &'a [Document],
        options: LoadOptions,
    ) -> BTreeMap<&'a str, String> {
        files
            .iter()
            .filter_map(|file| Some((&*file.name, self.trespass(file, files, options)?)))
            .collect()
    }

    fn trespass(&self, file: &Document, all: &[Document], options: LoadOptions) -> Option<String> {
        file.domains().into_iter().find_map(|domain| {
            let mut folders = self.owners.folders_of(&domain);
            if folders.is_empty() && !options.merge_domains {
                // With no owner listed, a folder that has the domain's name and a file for it is the owner.
                let namesake = self.owners.root.join(&domain);
                let defines_it = |other: &Document| {
                    Path::new(&other.name)
                        .parent()
                        .is_some_and(|folder| folder.starts_with(&namesake))
                        && other.domains().contains(&domain)
                };
                folders.extend(all.iter().any(defines_it).then_some(namesake));
            }
            let owner = folders.first()?;
            let is_within = folders
                .iter()
                .any(|folder| Path::new(&file.name).starts_with(folder));
            (!is_within).then(|| {
                format!(
                    "held back: {} names the domain {domain:?}, which belongs to the folder {}",
                    file.name,
                    owner.display()
                )
            })
        })
    }

    fn versions<'a>(&'a self, files: &'a FileContents) -> Vec<Versions<'a>> {
        let mut by_path = BTreeMap::<PathBuf, Versions<'_>>::new();
        for file in &*files.rules {
            by_path.entry((&file.name).into()).or_default().now = Some(file);
        }
        for file in &self.in_force {
            by_path.entry((&file.name).into()).or_default().in_force = Some(file);
        }
        for unreadable in &files.unreadable {
            // It may be a folder, whose files must not be taken for deleted.
            let is_within = |path: &PathBuf| path.starts_with(&unreadable.path);
            if !by_path.keys().any(is_within) {
                by_path.insert(unreadable.path.clone(), Versions::default());
            }
            for (_, file) in by_path.iter_mut().filter(|(path, _)| is_within(path)) {
                file.unreadable = Some(&unreadable.cause);
            }
        }
        by_path
            .into_iter()
            .map(|(path, file)| Versions { path, ..file })
            .collect()
    }
}

impl Group<'_> {
    fn hold_back(self, cause: &str, owners: &Owners, held_back: &mut HeldBack) {
        let is_changed =
            |file: &&Versions<'_>| file.unreadable.is_some() || file.now != file.in_force;
        let changed = self.files.iter().filter(is_changed);
        held_back
            .files
            .extend(changed.map(|file| file.path.display().to_string()));
        let subject = if self.domains.is_empty() {
            let owned: Vec<_> = self
                .files
                .iter()
                .flat_map(|file| owners.patterns_of(&file.path))
                .collect();
            if owned.is_empty() {
                held_back.unnamed_domains.push("*".into());
                "a file that names no domain is held back, so every domain without rules gets the failure policy".to_owned()
            } else {
                held_back.unnamed_domains.extend(owned);
                "a file that names no domain is held back, so its folder's domains without rules get the failure policy".to_owned()
            }
        } else {
            let names: Vec<_> = self.domains.iter().map(|it| format!("{it:?}")).collect();
            if self.files.iter().any(|file| file.in_force.is_some()) {
                format!(
                    "held back, with the last good rules in force: {}",
                    names.join(", ")
                )
            } else {
                format!(
                    "held back, and left to the failure policy: {}",
                    names.join(", ")
                )
            }
        };
        held_back.causes.push(format!("{subject}\n{cause}"));
        held_back.domains.extend(self.domains);
    }
}

/// Puts files that share a domain, directly or through other files, in one group.
fn groups(files: Vec<Versions<'_>>) -> Vec<Group<'_>> {
    let mut groups: Vec<Group<'_>> = Vec::new();
    for file in files {
        let mut domains = file.now.map(Document::domains).unwrap_or_default();
        if file.in_force != file.now {
            domains.extend(file.in_force.into_iter().flat_map(Document::domains));
        }
        let mut joined = Group::default();
        for group in groups.extract_if(.., |group| !group.domains.is_disjoint(&domains)) {
            joined.domains.extend(group.domains);
            joined.files.extend(group.files);
        }
        joined.domains.extend(domains);
        joined.files.push(file);
        groups.push(joined);
    }
    groups
}

/// The order of a domain's files decides the order of its wildcards, so it must be that of the folder.
fn in_order<'a>(files: impl Iterator<Item = &'a Document>) -> Vec<Document> {
    let mut files: Vec<_> = files.cloned().collect();
    files.sort_by(|one, other| Path::new(&one.name).cmp(Path::new(&other.name)));
    files
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::source::files::Unreadable;

    /// A domain with one rule, whose key tells the versions apart.
    fn good(domain: &str, key: &str) -> String {
        format!(
            "domain: {domain}\ndescriptors:\n  - {{key: {key}, rate_limit: {{unit: day, requests_per_unit: 1}}}}\n"
        )
    }

    fn bad(domain: &str) -> String {
        good(domain, "bad").replace("day", "fortnight")
    }

    fn document(name: &str, text: &str) -> Document {
        Document {
            name: name.to_owned(),
            bytes: text.into(),
        }
    }

    fn contents(files: &[(&str, String)]) -> FileContents {
        let rules = files.iter().map(|(name, text)| document(name, text));
        FileContents {
            rules: rules.collect(),
            overlay: None,
            unreadable: Vec::new(),
        }
    }

    fn load(loader: &mut IsolatingLoader, files: &[(&str, String)]) -> RuleSet {
        let loaded = loader.load(&contents(files), LoadOptions::default());
        loaded.unwrap().rules
    }

    /// The rules in force as `domain:key`, and the number of files held back.
    fn summary(rules: &RuleSet) -> (String, usize) {
        let names = rules.rules().iter();
        let names: Vec<_> = names
            .map(|it| format!("{}:{}", it.domain, it.key))
            .collect();
        (names.join(" "), rules.held_back.files.len())
    }

    #[test]
    fn a_bad_file_keeps_its_last_good_version_while_others_change() {
        let loader = &mut IsolatingLoader::default();
        load(loader, &[("a", good("a", "v1")), ("b", good("b", "v1"))]);
        for (version, broken) in [
            ("v2", bad("b")),
            ("v3", "domian: b".to_owned()),
            ("v4", String::new()),
            ("v5", "domain: [".to_owned()),
        ] {
            let rules = load(loader, &[("a", good("a", version)), ("b", broken)]);
            assert_eq!(summary(&rules), (format!("a:{version} b:v1"), 1));
            assert!(!rules.is_held_back(b"b") && !rules.is_held_back(b"other"));
        }
        let rules = load(loader, &[("b", good("b", "v6"))]);
        assert_eq!(summary(&rules), ("b:v6".to_owned(), 0));
    }

    #[test]
    fn a_file_that_never_loaded_marks_the_domain_that_it_names() {
        for broken in [
            bad("b"),
            "domain: b\ndescriptors:\n\t- [".to_owned(),
            "\u{feff}domain: \"b\" # ours\r\ndescriptors: [\r\n".to_owned(),
            "{\n  \"domain\": \"b\",\n  \"descriptors\": [".to_owned(),
            "domain: b\ndescriptors:\n- metadata:\n    domain: a\n  key: [".to_owned(),
        ] {
            let files = [("a", good("a", "v1")), ("b", broken.clone())];
            let rules = load(&mut IsolatingLoader::default(), &files);
            assert_eq!(summary(&rules), ("a:v1".to_owned(), 1), "{broken}");
            let held = [&b"a"[..], b"b", b"other"].map(|name| rules.is_held_back(name));
            assert_eq!(held, [false, true, false], "{broken}");
        }
    }

    #[test]
    fn a_new_file_that_names_no_domain_may_be_for_any_without_rules() {
        let files = [("a", good("a", "v1")), ("b", "domian: b".to_owned())];
        let rules = load(&mut IsolatingLoader::default(), &files);
        assert!(rules.is_held_back(b"b") && !rules.is_held_back(b"a"));
    }

    #[test]
    fn a_second_file_cannot_take_a_domain_over() {
        let loader = &mut IsolatingLoader::default();
        load(loader, &[("b", good("b", "v1"))]);
        let files = [("a", good("b", "taken")), ("b", good("b", "v1"))];
        assert_eq!(summary(&load(loader, &files)), ("b:v1".to_owned(), 1));
        let restarted = load(&mut IsolatingLoader::default(), &files);
        assert_eq!(summary(&restarted), (String::new(), 2));
    }

    #[test]
    fn a_file_that_is_renamed_and_broken_keeps_its_rules() {
        let loader = &mut IsolatingLoader::default();
        load(loader, &[("old", good("a", "v1"))]);
        assert_eq!(summary(&load(loader, &[("new", bad("a"))])).0, "a:v1");
        assert_eq!(summary(&load(loader, &[])), (String::new(), 0));
    }

    #[test]
    fn the_files_of_a_merged_domain_change_together() {
        let options = LoadOptions {
            merge_domains: true,
            ..LoadOptions::default()
        };
        let mut loader = IsolatingLoader::default();
        let mut load = |files: &[(&str, String)]| {
            summary(&loader.load(&contents(files), options).unwrap().rules)
        };
        load(&[("1", good("a", "x1")), ("2", good("a", "y1"))]);
        let changed = [
            ("1", good("a", "x2")),
            ("2", bad("a")),
            ("3", good("b", "z")),
        ];
        assert_eq!(load(&changed), ("a:x1 a:y1 b:z".to_owned(), 2));
    }

    #[test]
    fn the_files_of_a_folder_that_cannot_be_read_are_kept() {
        let loader = &mut IsolatingLoader::default();
        load(
            loader,
            &[("a/r", good("a", "v1")), ("b/r", good("b", "v1"))],
        );
        let mut files = contents(&[("a/r", good("a", "v2"))]);
        files.unreadable.push(Unreadable {
            path: "b".into(),
            cause: "cannot read b".to_owned(),
        });
        let rules = loader.load(&files, LoadOptions::default()).unwrap().rules;
        assert_eq!(summary(&rules), ("a:v2 b:v1".to_owned(), 1));
        assert!(rules.held_back.causes[0].contains("cannot read b"));
    }

    #[test]
    fn a_bad_overlay_refuses_the_whole_load() {
        let mut files = contents(&[("a", good("a", "v1"))]);
        files.overlay = Some(document("overlay.yaml", "overlay: ["));
        let loaded = IsolatingLoader::default().load(&files, LoadOptions::default());
        assert!(loaded.unwrap_err().to_string().contains("overlay.yaml"));
    }

    fn owned_by(list: &str) -> IsolatingLoader {
        let listed = list
            .split_terminator(',')
            .map(|owner| owner.parse().unwrap())
            .collect();
        IsolatingLoader::new(Owners {
            root: "rules".into(),
            listed,
        })
    }

    #[test]
    fn a_copied_domain_costs_its_owner_nothing_on_a_new_replica() {
        let files = [
            ("rules/a/r", good("b", "taken")),
            ("rules/b/r", good("b", "v1")),
        ];
        for owners in ["", "b=b", "b*=b,a=a"] {
            assert_eq!(
                summary(&load(&mut owned_by(owners), &files)),
                ("b:v1".to_owned(), 1),
                "{owners}"
            );
        }
    }

    #[test]
    fn a_team_that_copies_a_domain_keeps_its_own_rules_and_freezes_no_others() {
        let loader = &mut owned_by("a=one,b=two");
        load(
            loader,
            &[
                ("rules/one/r", good("a", "v1")),
                ("rules/two/r", good("b", "v1")),
            ],
        );
        let rules = load(
            loader,
            &[
                ("rules/one/r", good("b", "taken")),
                ("rules/two/r", good("b", "v2")),
            ],
        );
        assert_eq!(summary(&rules), ("a:v1 b:v2".to_owned(), 1));
    }

    #[test]
    fn a_nameless_file_holds_back_only_the_domains_of_its_folder() {
        let rules = load(
            &mut owned_by("shop-*-eu=one"),
            &[("rules/one/r", "domian: x".to_owned())],
        );
        assert!(rules.is_held_back(b"shop-web-eu"));
        assert!(!rules.is_held_back(b"shop-eu") && !rules.is_held_back(b"other"));
    }
}
