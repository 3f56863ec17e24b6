//! Which folder's files may define a domain, so that one team cannot take or break another's.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::Context;

use crate::rules::matches_pattern;

/// A folder that owns the domains which match a pattern.
#[derive(Clone, Debug)]
pub struct Owner {
    /// A domain's name, in which `*` stands for any text.
    pattern: String,
    /// It is relative to the rule folder.
    folder: PathBuf,
}

/// The owners of the domains under one rule folder.
#[derive(Clone, Debug, Default)]
pub struct Owners {
    pub root: PathBuf,
    pub listed: Vec<Owner>,
}

impl FromStr for Owner {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let parts = text
            .rsplit_once('=')
            .map(|(pattern, folder)| (pattern.trim(), folder.trim()));
        let (pattern, folder) = parts
            .filter(|(pattern, folder)| !pattern.is_empty() && !folder.is_empty())
            .context("expected DOMAIN=FOLDER")?;
        Ok(Self {
            pattern: pattern.into(),
            folder: folder.into(),
        })
    }
}

impl Owners {
    /// The folders that are listed for a domain. An exact name wins over a pattern.
    pub fn folders_of(&self, domain: &str) -> Vec<PathBuf> {
        let has_exact = self.listed.iter().any(|owner| owner.pattern == domain);
        let owns = |owner: &&Owner| {
            if has_exact {
                owner.pattern == domain
            } else {
                matches_pattern(&owner.pattern, domain)
            }
        };
        self.listed
            .iter()
            .filter(owns)
            .map(|owner| self.root.join(&owner.folder))
            .collect()
    }

    /// The patterns of the domains that a file's folder owns.
    pub fn patterns_of(&self, file: &Path) -> Vec<String> {
        let owners = self
            .listed
            .iter()
            .filter(|owner| file.starts_with(self.root.join(&owner.folder)));
        owners.map(|owner| owner.pattern.clone()).collect()
    }
}
