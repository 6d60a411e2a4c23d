//! Finds the server that a URL names, and connects to it.

use std::hash::BuildHasher;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use ::redis::aio::ConnectionLike;
use ::redis::{
    AsyncConnectionConfig, Client, Cmd, ConnectionAddr, ErrorKind, IntoConnectionInfo, RedisResult,
    TlsCertificates, Value,
};
use percent_encoding::percent_decode_str;

use crate::error::{Checked, ConfigError};
use crate::wait::BoxFuture;

const URL_FORMS: &str = "it must look like redis://[user:password@]host:port[/db], redis+cluster://host:port,host:port \
    or redis+sentinel://host:port,host:port/service[/db], with rediss for TLS";

pub trait Connection: Send + Sync {
    fn send_command<'a>(&'a self, command: &'a Cmd) -> BoxFuture<'a, RedisResult<Value>>;
}

impl<C: ConnectionLike + Clone + Send + Sync> Connection for C {
    fn send_command<'a>(&'a self, command: &'a Cmd) -> BoxFuture<'a, RedisResult<Value>> {
        Box::pin(async move { command.query_async(&mut self.clone()).await })
    }
}

/// A cluster node's host and port.
pub type NodeAddress = (String, u16);

pub enum Target {
    /// The user's connection, and the runtime that drives it.
    Given(Arc<dyn Connection>, OnceLock<tokio::runtime::Handle>),
    Url(Box<UrlTarget>),
}

pub struct UrlTarget {
    /// The server, the cluster's first nodes, or the sentinels.
    seeds: Vec<Client>,
    /// The credentials and the TLS settings for the nodes that the seeds name.
    template: Client,
    sentinel_service: Option<String>,
    /// Advanced by each attempt, so that a silent seed is not tried first for ever.
    next_seed: AtomicUsize,
}

impl UrlTarget {
    /// The error never repeats the URL, since it may hold a password.
    pub fn parse_url(url: &str) -> Result<Self, ConfigError> {
        Self::parse_parts(url.trim()).map_err(|cause| ConfigError::new("Redis URL", cause))
    }

    fn parse_parts(url: &str) -> Checked<Self> {
        let (scheme, rest) = url.split_once("://").unwrap_or_default();
        let scheme = scheme.to_ascii_lowercase().replace('-', "+");
        let (scheme, mode) = scheme.split_once('+').unwrap_or((&scheme, ""));
        if !matches!(scheme, "redis" | "rediss" | "valkey" | "valkeys") || mode == "unix" {
            let client = create_client(url, None)?;
            return Ok(Self {
                seeds: vec![client.clone()],
                template: client,
                sentinel_service: None,
                next_seed: 0.into(),
            });
        }
        let (authority, tail) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        let (credentials, hosts) =
            authority.split_at(authority.rfind('@').map_or(0, |index| index + 1));
        let (mut path, options) = tail.split_at(tail.find(['?', '#']).unwrap_or(tail.len()));
        let get_option = |name: &str| {
            options
                .split(['?', '&', '#'])
                .find_map(|option| option.strip_prefix(name)?.strip_prefix('='))
        };
        let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let root_certificate = get_option("ca_file")
            .map(|file| std::fs::read(decode(file)))
            .transpose()
            .map_err(|_| "its ca_file cannot be read")?;
        let sentinel_service = match mode {
            "sentinel" => {
                let service = path
                    .trim_start_matches('/')
                    .split('/')
                    .next()
                    .filter(|service| !service.is_empty());
                let service = service.ok_or("it has no service name after the sentinels, as in redis+sentinel://host:26379/mymaster")?;
                path = &path.trim_start_matches('/')[service.len()..];
                Some(decode(service))
            }
            "cluster" => None,
            "" if !hosts.contains(',') => None,
            _ => return Err(URL_FORMS),
        };
        let create = |credentials: &str, host: &str, path: &str| {
            create_client(
                &format!("{scheme}://{credentials}{}{path}{options}", host.trim()),
                root_certificate.clone(),
            )
        };
        let sentinel_credentials = get_option("sentinel_password")
            .map(|password| {
                format!("{}:{password}@", get_option("sentinel_username").unwrap_or_default())
            })
            .unwrap_or_default();
        let create_seed = |host: &str| match sentinel_service {
            Some(_) if !host.contains(':') => {
                create(&sentinel_credentials, &format!("{host}:26379"), "")
            }
            Some(_) => create(&sentinel_credentials, host, ""),
            None => create(credentials, host, path),
        };
        let seeds = hosts.split(',').map(create_seed).collect::<Checked<_>>()?;
        let template = create(credentials, hosts.split(',').next().unwrap_or_default(), path)?;
        Ok(Self { seeds, template, sentinel_service, next_seed: 0.into() })
    }

    async fn connect_node(
        &self,
        (node_host, node_port): &NodeAddress,
    ) -> RedisResult<Arc<dyn Connection>> {
        let info = self.template.get_connection_info().clone();
        let mut address = info.addr().clone();
        if let ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } =
            &mut address
        {
            // A node that does not know its own host is on the seed's.
            if !matches!(node_host.as_str(), "" | "?") {
                node_host.clone_into(host);
            }
            *port = *node_port;
        }
        connect_client(&Client::open(info.set_addr(address))?).await
    }

    async fn connect_seed(&self) -> RedisResult<Arc<dyn Connection>> {
        let first_index = self.next_seed.fetch_add(1, Relaxed);
        let connect = |index: usize| {
            Box::pin(async move {
                let connection =
                    connect_client(&self.seeds[(first_index + index) % self.seeds.len()]).await?;
                let Some(service) = &self.sentinel_service else { return Ok(connection) };
                let reply = connection
                    .send_command(
                        ::redis::cmd("SENTINEL").arg("GET-MASTER-ADDR-BY-NAME").arg(service),
                    )
                    .await?;
                let address: Option<NodeAddress> = ::redis::from_redis_value(reply)?;
                self.connect_node(&address.ok_or((
                    ErrorKind::InvalidClientConfig,
                    "the sentinel does not know the service",
                ))?)
                .await
            })
        };
        // All at once, so that a silent seed costs no time.
        futures_util::future::select_ok((0..self.seeds.len()).map(connect))
            .await
            .map(|(connection, _)| connection)
    }
}

fn create_client(url: &str, root_cert: Option<Vec<u8>>) -> Checked<Client> {
    let info = url.into_connection_info().map_err(|_| URL_FORMS)?;
    if matches!(info.addr(), ConnectionAddr::TcpTls { .. }) {
        // rustls needs a provider, and this fails only if the application has chosen one.
        #[allow(
            deprecated,
            reason = "the other provider needs a long C build; an application can install it first"
        )]
        let _ = rustls::crypto::ring::default_provider().install_default();
    }
    let tcp_settings = info.tcp_settings().clone().set_nodelay(true);
    let info = info.set_tcp_settings(tcp_settings);
    match root_cert {
        None => Client::open(info).map_err(|_| URL_FORMS),
        root_cert => Client::build_with_tls(info, TlsCertificates { client_tls: None, root_cert })
            .map_err(|_| "its ca_file needs a rediss scheme, and must hold PEM certificates"),
    }
}

async fn connect_client(client: &Client) -> RedisResult<Arc<dyn Connection>> {
    // The timeouts are the client's.
    let config =
        AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
    Ok(Arc::new(client.get_multiplexed_async_connection_with_config(&config).await?))
}

impl Target {
    /// Connects to a cluster's node, or else to the primary or any seed.
    pub async fn open_connection(
        &self,
        node: Option<&NodeAddress>,
    ) -> RedisResult<Arc<dyn Connection>> {
        match (self, node) {
            (Self::Given(connection, _), _) => Ok(Arc::clone(connection)),
            (Self::Url(target), Some(node)) => target.connect_node(node).await,
            (Self::Url(target), None) => target.connect_seed().await,
        }
    }

    /// Runs `exchange`, which fails if no reply comes within `timeout`.
    pub async fn limit_time<T>(
        &self,
        timeout: Duration,
        exchange: impl Future<Output = RedisResult<T>>,
    ) -> RedisResult<T> {
        let mut exchange = std::pin::pin!(exchange);
        if let Ok(result) = tokio::time::timeout(timeout, &mut exchange).await {
            return result;
        }
        // The reply may be here already, unread because this thread or the connection's runtime was
        // not running. So give the connection's runtime a little time of its own.
        let runtime =
            if let Self::Given(_, runtime) = self { runtime.get().cloned() } else { None };
        let grace = runtime
            .unwrap_or_else(tokio::runtime::Handle::current)
            .spawn(async move { tokio::time::sleep(timeout / 8).await });
        match futures_util::future::select(exchange, grace).await {
            futures_util::future::Either::Left((result, _)) => result,
            futures_util::future::Either::Right(_) => {
                Err(std::io::Error::from(std::io::ErrorKind::TimedOut).into())
            }
        }
    }
}

/// 128 random bits as text.
pub fn create_random_id() -> String {
    let [high, low] = [0u8, 1].map(|index| {
        std::hash::RandomState::new().hash_one((
            index,
            std::process::id(),
            std::time::SystemTime::now(),
        ))
    });
    format!("{high:016x}{low:016x}")
}
