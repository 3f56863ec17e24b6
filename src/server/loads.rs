//! Puts delivered rules into force.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::app::{App, now_ms};
use crate::rules::Loaded;

const MAX_WARNINGS: usize = 100;
/// Old rules are held this long, so that freeing them does not fall to a worker's last call.
const KEEP_OLD_RULES: Duration = Duration::from_millis(500);

/// A receiver for a source's deliveries, and a channel for the first good rules, or for bad ones if those are fatal.
pub fn receiver(
    app: Arc<App>,
    first_error_is_fatal: bool,
) -> (
    impl Fn(anyhow::Result<Loaded>) + Send + Sync + 'static,
    oneshot::Receiver<anyhow::Result<()>>,
) {
    let (first, first_result) = oneshot::channel();
    let first = Mutex::new(Some(first));
    let deliver = move |delivery: anyhow::Result<Loaded>| {
        let delivery = delivery.and_then(|loaded| {
            if let Some(file) = app
                .data_file
                .as_ref()
                .filter(|_| loaded.rules.keeps_state())
            {
                file.open()
                    .context("rules with `client_keys` or `ledger` need somewhere to keep them")?;
            }
            Ok(loaded)
        });
        let outcome = match delivery {
            Ok(loaded) => {
                accept(&app, loaded);
                Ok(())
            }
            Err(error) if first_error_is_fatal && first.lock().is_some() => Err(error),
            Err(error) => return refuse(&app, &error),
        };
        if let Some(first) = first.lock().take() {
            let _ = first.send(outcome);
        }
    };
    (deliver, first_result)
}

fn accept(app: &Arc<App>, Loaded { rules, warnings }: Loaded) {
    let (count, domains, now) = (rules.rules().len(), rules.domain_count(), now_ms());
    let shown: Vec<_> = warnings
        .iter()
        .take(MAX_WARNINGS)
        .map(|warning| warning.brief())
        .collect();
    let losses = app
        .limiter
        .active()
        .map(|old| old.rules.losses(&rules))
        .unwrap_or_default();
    for warning in shown.iter().chain(&losses) {
        tracing::warn!("{warning}");
    }
    let (files_held_back, causes) = (rules.held_back.files.len(), rules.held_back.causes.clone());
    for cause in causes.iter().take(MAX_WARNINGS) {
        tracing::error!("{cause}");
    }
    app.note_rules(&rules);
    let digest = rules.digest.clone();
    let has_new_secrets = app
        .limiter
        .active()
        .is_ok_and(|old| rules.has_new_secrets(&old.rules));
    if let Some(old) = app.limiter.install(rules) {
        if has_new_secrets {
            app.limiter.observers.forget_values();
        }
        let app = app.clone();
        tokio::task::spawn_blocking(move || {
            std::thread::sleep(KEEP_OLD_RULES);
            drop(old);
            // The calls that were under way still went by the old rules.
            if has_new_secrets {
                app.limiter.observers.forget_values();
            }
        });
    }
    app.metrics.good_loads.inc();
    app.metrics.rules.set(count as i64);
    app.metrics.files_held_back.set(files_held_back as i64);
    // An alert that was written for whole loads must also see an edit that did not take effect.
    app.metrics.last_load_ok.set(causes.is_empty().into());
    if !causes.is_empty() {
        app.metrics.bad_loads.inc();
    }
    app.metrics.last_load_time.set((now / 1000) as i64);
    tracing::info!(
        rules = count,
        digest,
        domains,
        warnings = warnings.len(),
        "loaded rules"
    );
    let mut load = app.load.lock();
    load.generation += 1;
    load.digest = digest;
    load.loaded_ms = Some(now);
    load.error = (!causes.is_empty()).then(|| causes.join("\n\n"));
    load.warnings = shown;
    load.warning_count = warnings.iter().map(|warning| warning.count).sum();
}

fn refuse(app: &App, error: &anyhow::Error) {
    let cause = format!("{error:#}");
    app.metrics.bad_loads.inc();
    app.metrics.last_load_ok.set(0);
    tracing::error!(cause, "refused new rules, and kept those in force");
    app.load.lock().error = Some(cause);
}
