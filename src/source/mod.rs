//! Delivers rule sets, from files or from an xDS server.

mod files;
#[cfg(feature = "server")]
mod isolation;
#[cfg(feature = "server")]
pub mod manifests;
#[cfg(feature = "server")]
mod owners;
#[cfg(feature = "server")]
mod resource;
#[cfg(feature = "server")]
mod watch;
#[cfg(feature = "server")]
mod xds;

use std::path::{Path, PathBuf};

use self::files::{FileContents, RulePaths};
pub use self::files::{file_versions, read_file};
#[cfg(feature = "server")]
pub use self::owners::Owner;
#[cfg(feature = "server")]
pub use self::watch::{Source, watch};
#[cfg(feature = "server")]
pub use self::xds::XdsSettings;
use crate::rules::{LoadOptions, Loaded, RuleSet};

/// The settings that change how rules load, whatever their source.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub load: LoadOptions,
    pub overlay: Option<PathBuf>,
}

/// Loads a file or a folder once. The error for bad rules is a [`crate::rules::Problems`].
pub fn load_files(path: &Path, options: &Options) -> anyhow::Result<Loaded> {
    let FileContents { rules, overlay, .. } = RulePaths {
        rules: Some(path.into()),
        overlay: options.overlay.clone(),
    }
    .read()?;
    Ok(RuleSet::load(&rules, overlay.as_ref(), options.load)?)
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await {
        Ok(done) => done,
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        // The runtime is shutting down.
        Err(_) => std::future::pending().await,
    }
}
