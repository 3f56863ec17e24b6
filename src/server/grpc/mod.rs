//! The gRPC listener: its TLS, its health, and the services that its connections share.

mod connection;
mod direct;
mod framing;
mod health;
mod method;
mod standard;
mod status;
mod unary;

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use tokio::time::sleep;

pub use self::method::Method;
use self::standard::StandardServices;
use super::GrpcSettings;
use super::access::Peer;
use super::app::App;
use super::certificates::Certificates;
use super::connections::{Link, MeteredSocket};
use super::listener::Socket;

/// How often health is looked at.
const TICK: Duration = Duration::from_millis(500);

pub struct Service {
    app: Arc<App>,
    settings: GrpcSettings,
    certificates: Option<Certificates>,
    standard: StandardServices,
}

impl Service {
    pub async fn new(app: Arc<App>, settings: GrpcSettings) -> anyhow::Result<Arc<Self>> {
        let certificates = settings.tls.clone().map(Certificates::load).transpose()?;
        Ok(Arc::new(Self {
            app,
            settings,
            certificates,
            standard: StandardServices::new()?,
        }))
    }

    pub fn report_health(&self) {
        self.standard.health.send_replace(health::State {
            is_draining: self.app.draining.is_cancelled(),
            is_healthy: self.app.why_unhealthy().is_none(),
        });
    }

    /// Never returns.
    pub async fn keep_current(&self) {
        let certificates = async {
            if let Some(certificates) = &self.certificates {
                certificates.keep_current().await;
            }
        };
        let health = async {
            loop {
                sleep(TICK).await;
                self.report_health();
            }
        };
        let ((), ()) = tokio::join!(certificates, health);
    }

    pub async fn serve(self: Arc<Self>, socket: Socket, link: Arc<Link>) -> anyhow::Result<()> {
        // Each kind of stream has a future of its own size, and a connection pays only for its own.
        match socket {
            Socket::Tcp(stream, address) => {
                let peer = Peer::new(Some(address.ip()));
                Box::pin(self.serve_stream(TcpStream::from_std(stream)?, link, peer)).await
            }
            Socket::Unix(stream) => {
                let peer = Peer::new(None);
                Box::pin(self.serve_stream(UnixStream::from_std(stream)?, link, peer)).await
            }
        }
    }

    async fn serve_stream(
        &self,
        stream: impl AsyncRead + AsyncWrite + AsFd + Unpin,
        link: Arc<Link>,
        mut peer: Peer,
    ) -> anyhow::Result<()> {
        let stream = MeteredSocket::new(stream, link.clone());
        let Some(certificates) = &self.certificates else {
            return Box::pin(connection::serve(self, stream, link, peer)).await;
        };
        match Box::pin(certificates.accept(&self.app, stream, &mut peer)).await? {
            Some(stream) => Box::pin(connection::serve(self, stream, link, peer)).await,
            None => Ok(()),
        }
    }
}

/// Gives each chunk's room in the flow-control window back as it is read.
fn chunks(mut body: h2::RecvStream) -> impl futures_util::Stream<Item = Result<Bytes, h2::Error>> {
    futures_util::stream::poll_fn(move |context| {
        body.poll_data(context).map_ok(|chunk| {
            let _ = body.flow_control().release_capacity(chunk.len());
            chunk
        })
    })
}
