//! Sockets, and the task that serves each connection.

use std::convert::Infallible;
use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};

use super::{body, routes};
use crate::error::{Context, Error, Result, ensure};
use crate::server::Server;

/// The pause after a failure to accept, which usually means that no file descriptor is free.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

pub enum Listener {
    Tcp(TcpListener, SocketAddr),
    #[cfg(unix)]
    Unix(std::os::unix::net::UnixListener, PathBuf),
}

/// Dropping it removes the socket's file, if there is one.
pub struct Listening(Option<PathBuf>);

impl Drop for Listening {
    fn drop(&mut self) {
        let _ = self.0.as_ref().map(std::fs::remove_file);
    }
}

impl Listener {
    /// `host` is a name, an address, or the path of a Unix socket if it ends with `.sock`.
    pub fn bind(host: &str, port: u16) -> Result<Self> {
        #[cfg(unix)]
        if host.ends_with(".sock") {
            use std::os::unix::{fs::FileTypeExt, net};
            let is_socket = std::fs::metadata(host).is_ok_and(|file| file.file_type().is_socket());
            if is_socket && net::UnixStream::connect(host).is_err_and(|e| e.kind() == io::ErrorKind::ConnectionRefused)
            {
                let _ = std::fs::remove_file(host);
            }
            let socket = net::UnixListener::bind(host).context(|| format!("cannot listen on {host}"))?;
            return Ok(Self::Unix(socket, host.into()));
        }
        let addresses = (host.trim_matches(['[', ']']), port).to_socket_addrs();
        let addresses = addresses.context(|| format!("cannot find --host {host}"))?;
        let address = addresses.min_by_key(SocketAddr::is_ipv6).context(|| format!("--host {host} has no address"))?;
        let socket = TcpListener::bind(address);
        let in_use = socket.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse);
        ensure!(!in_use, "port {port} on {host} is in use: stop the program that holds it, or choose another --port");
        let failed = || format!("cannot listen on {address} (check --host and --port)");
        let socket = socket.context(failed)?;
        let address = socket.local_addr().context(failed)?;
        Ok(Self::Tcp(socket, address))
    }

    /// Whether only this machine can connect.
    pub fn is_local(&self) -> bool {
        !matches!(self, Self::Tcp(_, address) if !address.ip().is_loopback())
    }

    pub(in crate::server) fn start(self, server: &Arc<Server>) -> Result<Listening> {
        let server = server.clone();
        match self {
            Self::Tcp(socket, _) => {
                let socket = socket.set_nonblocking(true).and_then(|()| tokio::net::TcpListener::from_std(socket));
                let socket = socket.map_err(Error::system)?;
                tokio::spawn(async move {
                    loop {
                        let stream = socket.accept().await.map(|(stream, _)| stream);
                        let local = stream.as_ref().ok().and_then(|stream| stream.local_addr().ok());
                        let is_local = local.is_none_or(|address| address.ip().to_canonical().is_loopback());
                        converse(stream.inspect(|stream| drop(stream.set_nodelay(true))), &server, is_local).await;
                    }
                });
                Ok(Listening(None))
            }
            #[cfg(unix)]
            Self::Unix(socket, path) => {
                let socket = socket.set_nonblocking(true).and_then(|()| tokio::net::UnixListener::from_std(socket));
                let socket = socket.map_err(Error::system)?;
                tokio::spawn(async move {
                    loop {
                        converse(socket.accept().await.map(|(stream, _)| stream), &server, false).await;
                    }
                });
                Ok(Listening(Some(path)))
            }
        }
    }
}

impl fmt::Display for Listener {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Tcp(_, address) => write!(out, "http://{address}"),
            #[cfg(unix)]
            Self::Unix(_, path) => write!(out, "unix://{}", path.display()),
        }
    }
}

/// Serves a connection in a task of its own. When the client leaves, hyper drops the request, which cancels it.
async fn converse(
    stream: io::Result<impl AsyncRead + AsyncWrite + Unpin + Send + 'static>,
    server: &Arc<Server>,
    is_local: bool,
) {
    let Ok(stream) = stream else { return tokio::time::sleep(ACCEPT_PAUSE).await };
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(server.config.timeout).title_case_headers(true);
    let mut stream = tokio_io_timeout::TimeoutWriter::new(stream);
    stream.set_timeout(Some(server.config.timeout));
    let server = server.clone();
    let connection = server.connections.admit().await;
    let own = connection.clone();
    let answer = hyper::service::service_fn(move |request| {
        let server = server.clone();
        let open = Arc::new(own.begin_request());
        async move { Ok::<_, Infallible>(body::holding(routes::answer(&server, request, is_local).await, open)) }
    });
    tokio::spawn(async move {
        tokio::select! {
            _ = http.serve_connection(TokioIo::new(Box::pin(stream)), answer) => {}
            () = connection.displaced() => {}
        }
    });
}
