//! Follows a source of rules, and delivers each new version.

use std::convert::Infallible;
use std::fmt;
use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;

use futures_util::{Stream, StreamExt};
use tokio::sync::{Notify, mpsc};

use super::files::{self, FileContents, RulePaths};
use super::isolation::IsolatingLoader;
use super::owners::{Owner, Owners};
use super::xds::{XdsClient, XdsSettings, XdsUpdate};
use super::{Options, blocking};
use crate::rules::{Document, LoadOptions, Loaded, RuleSet};

/// Where the rules come from.
#[derive(Clone, Debug)]
pub enum Source {
    /// A file or a folder.
    Files {
        path: PathBuf,
        /// A bad file holds back only its own domains.
        isolate_domains: bool,
        /// Under `isolate_domains`, the folders that own domains.
        owners: Vec<Owner>,
    },
    Xds(Box<XdsSettings>),
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Files { path, .. } => path.display().fmt(f),
            Self::Xds(settings) => write!(f, "the xDS server {}", settings.url),
        }
    }
}

/// Delivers the first load and each later change, good or bad. Fails only on bad settings.
pub async fn watch(
    source: Source,
    Options { load, overlay }: Options,
    reload: Arc<Notify>,
    deliver: impl Fn(anyhow::Result<Loaded>) + Send + Sync + 'static,
) -> anyhow::Result<Infallible> {
    let loader = RuleLoader {
        load,
        deliver: Arc::new(deliver),
    };
    match source {
        Source::Files {
            path,
            isolate_domains,
            owners,
        } => {
            let owners = Owners {
                root: path.clone(),
                listed: owners,
            };
            let paths = RulePaths {
                rules: Some(path),
                overlay,
            };
            let changes = files::changes(paths, reload);
            if isolate_domains {
                Ok(loader.follow_files_by_domain(changes, owners).await)
            } else {
                Ok(loader.follow_files(changes).await)
            }
        }
        Source::Xds(settings) => {
            let client = XdsClient::new(*settings)?;
            let (sender, updates) = mpsc::channel(1);
            let paths = RulePaths {
                rules: None,
                overlay,
            };
            let overlays = files::changes(paths, reload);
            tokio::select! {
                never = client.run(sender) => Ok(never),
                failed = loader.follow_xds(updates, overlays) => failed,
            }
        }
    }
}

/// Loads each new version of the rules and passes the result to a callback.
struct RuleLoader<F> {
    load: LoadOptions,
    deliver: Arc<F>,
}

impl<F: Fn(anyhow::Result<Loaded>) + Send + Sync + 'static> RuleLoader<F> {
    /// Runs the callback on a blocking thread, because installing a large rule set takes a while.
    async fn deliver(&self, loaded: anyhow::Result<Loaded>) {
        let deliver = self.deliver.clone();
        blocking(move || deliver(loaded)).await;
    }

    async fn load(
        &self,
        rules: &Arc<[Document]>,
        overlay: &Option<Document>,
    ) -> anyhow::Result<Loaded> {
        let rules = rules.clone();
        let overlay = overlay.clone();
        let load = self.load;
        Ok(blocking(move || RuleSet::load(&rules, overlay.as_ref(), load)).await?)
    }

    async fn follow_files(
        &self,
        changes: impl Stream<Item = anyhow::Result<FileContents>>,
    ) -> Infallible {
        let mut changes = pin!(changes);
        while let Some(change) = changes.next().await {
            let loaded = match change.and_then(FileContents::complete) {
                Ok(files) => self.load(&files.rules, &files.overlay).await,
                Err(error) => Err(error),
            };
            self.deliver(loaded).await;
        }
        std::future::pending().await
    }

    async fn follow_files_by_domain(
        &self,
        changes: impl Stream<Item = anyhow::Result<FileContents>>,
        owners: Owners,
    ) -> Infallible {
        let mut changes = pin!(changes);
        let mut loader = IsolatingLoader::new(owners);
        while let Some(change) = changes.next().await {
            let options = self.load;
            let loaded;
            (loaded, loader) = blocking(move || {
                let loaded = change.and_then(|files| loader.load(&files, options));
                (loaded, loader)
            })
            .await;
            self.deliver(loaded).await;
        }
        std::future::pending().await
    }

    /// Reloads when either the xDS resources or the overlay change. If the new version of one is
    /// bad, its last good version stays in use.
    async fn follow_xds(
        &self,
        mut updates: mpsc::Receiver<XdsUpdate>,
        overlays: impl Stream<Item = anyhow::Result<FileContents>>,
    ) -> anyhow::Result<Infallible> {
        let mut overlays = pin!(overlays);
        let mut overlay = match overlays.next().await {
            Some(first) => first?.overlay,
            None => None,
        };
        // Loading the overlay without rules makes a bad one fail at startup.
        self.load(&Arc::default(), &overlay).await?;
        let mut accepted: Option<Arc<[Document]>> = None;
        let mut refusal: Option<String> = None;
        loop {
            tokio::select! {
                Some(XdsUpdate { resources, reply }) = updates.recv() => {
                    let loaded = match resources {
                        Ok(rules) if refusal.is_none() && accepted.as_ref() == Some(&rules) => {
                            _ = reply.send(None);
                            continue;
                        }
                        Ok(rules) => {
                            let loaded = self.load(&rules, &overlay).await;
                            if loaded.is_ok() {
                                accepted = Some(rules);
                            }
                            loaded
                        }
                        Err(error) => Err(error),
                    };
                    let reason = loaded.as_ref().err().map(|error| format!("{error:#}"));
                    // Servers keep resending a refused update, so it is reported only once.
                    if reason.is_none() || reason != refusal {
                        self.deliver(loaded).await;
                    }
                    refusal.clone_from(&reason);
                    _ = reply.send(reason);
                }
                Some(change) = overlays.next() => {
                    let rules = accepted.clone().unwrap_or_default();
                    let loaded = match change {
                        Ok(new) => {
                            let loaded = self.load(&rules, &new.overlay).await;
                            if loaded.is_ok() {
                                overlay = new.overlay;
                            }
                            loaded
                        }
                        Err(error) => Err(error),
                    };
                    // Until the server has sent rules, a good overlay has nothing to apply to.
                    if accepted.is_some() || loaded.is_err() {
                        self.deliver(loaded).await;
                    }
                }
            }
        }
    }
}
