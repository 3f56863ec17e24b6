//! The service: its listeners, and its life from the first rules to the drain.

mod access;
mod app;
mod backup;
mod body;
mod certificates;
mod clients;
mod connections;
mod console;
mod grpc;
mod http;
mod http2;
mod listener;
mod loads;
mod protobuf;
mod ratelimit_fields;
mod refusal_body;
mod rls;
mod settings;
mod top;
mod trace;
mod v1;
mod webhooks;
mod why;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::Notify;
use tokio::time::{interval, sleep, timeout};

pub use self::access::{Callers, Verb, check_name, token_sha256};
use self::app::App;
use self::certificates::Certificates;
pub use self::clients::change_of;
pub use self::grpc::Method;
use self::listener::Listener;
pub use self::settings::{
    AccessSettings, ApiSettings, GrpcSettings, HostAndPort, RefusalBody, Settings, StoreChoice,
    WebhookSettings,
};
pub use self::v1::limit_override;
use crate::source::{self, Source};
use crate::telemetry::statsd::Exporter;
use crate::workers::{self, Workers};

/// Long enough for Kubernetes and Envoy to see that a replica is unhealthy.
const DRAIN_DELAY: Duration = Duration::from_secs(5);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);
const RETURN_INTERVAL: Duration = Duration::from_secs(3);
const PRUNE_INTERVAL: Duration = Duration::from_secs(3600);

/// Serves until told to stop. This thread accepts connections and watches for rules, and the workers take the calls.
pub fn run(settings: Settings) -> anyhow::Result<()> {
    let control = workers::runtime()?;
    let served = control.block_on(serve(settings));
    control.shutdown_background();
    served
}

async fn serve(settings: Settings) -> anyhow::Result<()> {
    let reload = Arc::new(Notify::new());
    let reload_callers = Arc::new(Notify::new());
    let mut signals = Signals::new([reload.clone(), reload_callers.clone()])?;
    let workers =
        Workers::start(settings.threads.get()).context("cannot start the worker threads")?;
    let app = Arc::new(App::new(&settings, &workers).await?);
    if let Some(webhook) = settings.webhook.clone() {
        app.limiter
            .store
            .tasks
            .keep_running(webhooks::Poster::new(webhook, app.limiter.clone())?.run());
    }
    let grpc = grpc::Service::new(app.clone(), settings.grpc.clone()).await?;
    let http_certificates = match settings.http_tls.clone() {
        Some(tls) => Some(Arc::new(Certificates::load(tls)?)),
        None => None,
    };
    let renewing = async {
        if let Some(certificates) = &http_certificates {
            certificates.keep_current().await;
        }
        std::future::pending().await
    };
    let mut exporter = settings
        .statsd
        .clone()
        .map(|statsd| Exporter::new(statsd, app.metrics.clone()));

    // A management server can correct itself, but nobody is watching a file at start-up.
    let is_fatal = matches!(settings.source, Source::Files { .. }) && !settings.start_without_rules;
    let (deliver, first_rules) = loads::receiver(app.clone(), is_fatal);
    let watching = source::watch(
        settings.source.clone(),
        settings.source_options.clone(),
        reload,
        deliver,
    );
    let exporting = async {
        if let Some(exporter) = &mut exporter {
            exporter.run().await;
        }
        std::future::pending().await
    };
    let serving = async {
        if !settings.start_without_rules {
            tokio::select! {
                loaded = first_rules => loaded??,
                _ = signals.stop() => return Ok(()),
            }
        }
        grpc.report_health();
        listen(&app, &grpc, http_certificates.clone(), &settings).await?;
        let delay = signals.stop().await;
        drain(
            &app,
            &grpc,
            settings.drain_delay.unwrap_or(delay),
            settings.drain_timeout,
            &mut signals,
        )
        .await;
        anyhow::Ok(())
    };
    tokio::select! {
        served = serving => served?,
        Err(error) = watching => return Err(error),
        () = exporting => {}
        () = prune_series(&app) => {}
        () = app.connections.close_stalled() => {}
        () = return_memory() => {}
        () = grpc.keep_current() => {}
        () = renewing => {}
        () = write_history(&app) => {}
        () = app.access.keep_current(reload_callers) => {}
    }

    // Settles and undos that outlived their calls come first, since they still bill.
    if timeout(FLUSH_TIMEOUT, app.limiter.store.tasks.drain())
        .await
        .is_err()
    {
        tracing::warn!("stopped before all background work had ended");
    }
    let _ = timeout(FLUSH_TIMEOUT, app.limiter.store.counters.flush()).await;
    app.limiter
        .ledgers
        .sign_off(settings.drain_timeout.max(FLUSH_TIMEOUT))
        .await;
    if let Some(file) = &app.data_file {
        file.close().await;
    }
    if let Some(exporter) = &mut exporter {
        let _ = timeout(FLUSH_TIMEOUT, exporter.flush()).await;
    }
    if let Some(history) = &app.limiter.observers.history {
        let _ = timeout(FLUSH_TIMEOUT, history.flush(&app.limiter.store)).await;
    }
    let flush_traces = tokio::task::spawn_blocking(move || {
        if let Some(tracer) = &app.tracer {
            tracer.shutdown();
        }
    });
    let _ = timeout(FLUSH_TIMEOUT, flush_traces).await;
    Ok(())
}

/// Binds every port before it serves any, so that a clash ends the process before a call is taken.
async fn listen(
    app: &Arc<App>,
    grpc: &Arc<grpc::Service>,
    http_certificates: Option<Arc<Certificates>>,
    settings: &Settings,
) -> anyhow::Result<()> {
    let for_grpc = match &settings.grpc.unix_socket {
        Some(path) => Listener::unix(path)?,
        None => Listener::tcp(&settings.grpc.address)
            .await
            .context("gRPC")?,
    };
    let mut for_http = vec![(
        Listener::tcp(&settings.http).await.context("HTTP")?,
        http::public(app.clone(), http_certificates),
    )];
    tracing::info!(target: "listening", grpc = %for_grpc, "listening");
    tracing::info!(target: "listening", http = %for_http[0].0, "listening");
    if let Some((address, path)) = &settings.prometheus {
        let listener = Listener::tcp(address).await.context("PROMETHEUS_ADDR")?;
        tracing::info!(target: "listening", metrics = %listener, "listening");
        for_http.push((listener, http::metrics_alone(app.clone(), path.clone())));
    }
    match Listener::tcp(&settings.debug).await {
        Ok(listener) => {
            tracing::info!(target: "listening", debug = %listener, "listening");
            let service = console::service(app.clone(), listener.is_loopback());
            for_http.push((listener, service));
        }
        Err(error) => tracing::warn!(cause = format!("{error:#}"), "running without the console"),
    }

    let grpc = grpc.clone();
    for_grpc.distribute(app, move |socket, link| grpc.clone().serve(socket, link));
    for (listener, service) in for_http {
        let service = Arc::new(service);
        listener.distribute(app, move |socket, link| service.clone().serve(socket, link));
    }
    Ok(())
}

/// A second signal skips what is left of a step.
async fn drain(
    app: &App,
    grpc: &grpc::Service,
    delay: Duration,
    limit: Duration,
    signals: &mut Signals,
) {
    tracing::info!(?delay, "draining");
    app.draining.cancel();
    grpc.report_health();
    tokio::select! {
        () = sleep(delay) => {}
        _ = signals.stop() => {}
    }
    app.limiter.waiters.release();
    app.stop.cancel();
    app.tasks.close();
    tokio::select! {
        () = app.tasks.wait() => {}
        () = sleep(limit) => tracing::warn!(connections = app.tasks.len(), "the drain timed out"),
        _ = signals.stop() => {}
    }
}

async fn write_history(app: &App) {
    if let Some(history) = &app.limiter.observers.history {
        history.keep_writing(&app.limiter.store).await;
    }
    std::future::pending().await
}

async fn prune_series(app: &App) {
    let mut ticks = interval(PRUNE_INTERVAL);
    loop {
        ticks.tick().await;
        app.metrics.series.prune();
    }
}

/// The allocator would keep what the map of counters has outgrown, or a reload has freed, until it is next busy.
async fn return_memory() {
    loop {
        sleep(RETURN_INTERVAL).await;
        let _ = tokio::task::spawn_blocking(|| mimalloc::collect(true)).await;
    }
}

struct Signals {
    terminate: Signal,
    interrupt: Signal,
}

impl Signals {
    /// SIGHUP notifies each of `reloads`.
    fn new(reloads: [Arc<Notify>; 2]) -> std::io::Result<Self> {
        let mut hangup = signal(SignalKind::hangup())?;
        tokio::spawn(async move {
            while hangup.recv().await.is_some() {
                for reload in &reloads {
                    reload.notify_one();
                }
            }
        });
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
        })
    }

    /// Waits for a signal to stop, and gives the drain delay that goes with it.
    async fn stop(&mut self) -> Duration {
        tokio::select! {
            _ = self.terminate.recv() => DRAIN_DELAY,
            _ = self.interrupt.recv() => Duration::ZERO,
        }
    }
}

#[cfg(test)]
mod fuzzing;
