//! Connects to a server, and follows a Sentinel service's primary.

use std::hash::BuildHasher;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use ::redis::aio::ConnectionLike;
use ::redis::{AsyncConnectionConfig, Cmd, ConnectionInfo, RedisResult, Value};
use futures_util::future::{Either, select, select_ok};

use super::driver::spawn_task;
use super::error::ConnectionError;
use super::url::{NodeAddress, ServerUrl};
use crate::wait::BoxFuture;

/// A planned fail-over leaves the old primary writable for some seconds, so the sentinels must be asked.
const SENTINEL_POLL_INTERVAL: Duration = Duration::from_millis(250);
const SENTINEL_TIMEOUT: Duration = Duration::from_secs(2);

pub trait Connection: Send + Sync {
    /// With `is_asking`, a cluster's node runs it on a slot that it is still importing.
    fn send_command<'a>(
        &'a self,
        command: &'a Cmd,
        is_asking: bool,
    ) -> BoxFuture<'a, RedisResult<Value>>;

    /// Whether the sentinels have named another primary.
    fn is_replaced(&self) -> bool {
        false
    }
}

impl<C: ConnectionLike + Clone + Send + Sync> Connection for C {
    fn send_command<'a>(
        &'a self,
        command: &'a Cmd,
        is_asking: bool,
    ) -> BoxFuture<'a, RedisResult<Value>> {
        Box::pin(async move {
            if !is_asking {
                return command.query_async(&mut self.clone()).await;
            }
            let mut pipeline = ::redis::pipe();
            pipeline.cmd("ASKING").add_command(command.clone());
            let mut replies = self.clone().req_packed_commands(&pipeline, 1, 1).await?;
            replies.pop().unwrap_or(Value::Nil).extract_error()
        })
    }
}

struct PrimaryConnection {
    connection: Arc<dyn Connection>,
    is_replaced: AtomicBool,
}

impl Connection for PrimaryConnection {
    fn send_command<'a>(
        &'a self,
        command: &'a Cmd,
        is_asking: bool,
    ) -> BoxFuture<'a, RedisResult<Value>> {
        self.connection.send_command(command, is_asking)
    }

    fn is_replaced(&self) -> bool {
        self.is_replaced.load(Relaxed)
    }
}

pub type Connected = Result<Arc<dyn Connection>, ConnectionError>;

/// Returns a user's name and password.
pub type CredentialsCallback =
    Box<dyn Fn() -> BoxFuture<'static, Result<(String, String), ConnectionError>> + Send + Sync>;

pub enum Target {
    /// The user's connection, and the runtime that drives it.
    Given(Arc<dyn Connection>, OnceLock<tokio::runtime::Handle>),
    Url(Arc<UrlTarget>),
}

pub struct UrlTarget {
    pub url: ServerUrl,
    pub get_credentials: Option<CredentialsCallback>,
    /// Advanced by each attempt, so that one seed is not always the first.
    pub next_seed: AtomicUsize,
}

impl UrlTarget {
    async fn connect_client(&self, info: ConnectionInfo) -> Connected {
        let client = self.url.create_client(info).map_err(|cause| {
            ConnectionError::from_misconfiguration(format_args!("invalid Redis URL: {cause}"))
        })?;
        // The timeouts are the node client's.
        let config =
            AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        let connection = client.get_multiplexed_async_connection_with_config(&config).await;
        Ok(Arc::new(connection.map_err(|error| ConnectionError::from_redis(&error))?))
    }

    async fn connect_node(&self, mut info: ConnectionInfo) -> Connected {
        if let Some(get_credentials) = &self.get_credentials {
            let (username, password) = get_credentials().await?;
            let username = if username.is_empty() { "default" } else { &username };
            let settings = info.redis_settings().clone();
            info = info.set_redis_settings(settings.set_username(username).set_password(password));
        }
        self.connect_client(info).await
    }

    /// Tries every seed at once, so that a silent one costs no time.
    async fn race_seeds<T, F: Future<Output = Result<T, ConnectionError>>>(
        &self,
        attempt: impl Fn(ConnectionInfo) -> F,
    ) -> Result<T, ConnectionError> {
        let mut seeds = self.url.seeds.clone();
        seeds.rotate_left(self.next_seed.fetch_add(1, Relaxed) % self.url.seeds.len());
        let attempts: Vec<_> = seeds.into_iter().map(|seed| Box::pin(attempt(seed))).collect();
        Ok(select_ok(attempts).await?.0)
    }

    /// A sentinel that answers, and the primary that it names.
    async fn find_primary(&self) -> Result<(Arc<dyn Connection>, NodeAddress), ConnectionError> {
        self.race_seeds(|seed| async {
            let sentinel = self.connect_client(seed).await?;
            let address = self.query_primary(&*sentinel).await?;
            Ok((sentinel, address))
        })
        .await
    }

    async fn query_primary(
        &self,
        sentinel: &dyn Connection,
    ) -> Result<NodeAddress, ConnectionError> {
        let mut command = ::redis::cmd("SENTINEL");
        command.arg("GET-MASTER-ADDR-BY-NAME").arg(&self.url.sentinel_service);
        let reply = sentinel.send_command(&command, false).await;
        ::redis::from_redis_value(reply.map_err(|error| ConnectionError::from_redis(&error))?)
            .map_err(|_| {
                ConnectionError::from_misconfiguration("the sentinel does not know the service")
            })
    }

    async fn connect_primary(self: &Arc<Self>) -> Connected {
        let (sentinel, address) = self.find_primary().await?;
        let connection = self.connect_node(self.url.create_node_info(&address)).await?;
        let primary = Arc::new(PrimaryConnection { connection, is_replaced: false.into() });
        spawn_task(Arc::clone(self).watch_primary(sentinel, address, Arc::downgrade(&primary)));
        Ok(primary)
    }

    async fn watch_primary(
        self: Arc<Self>,
        mut sentinel: Arc<dyn Connection>,
        address: NodeAddress,
        primary: Weak<PrimaryConnection>,
    ) {
        use tokio::time::{sleep, timeout};
        while primary.strong_count() > 0 {
            sleep(SENTINEL_POLL_INTERVAL).await;
            if let Ok(Ok(current)) = timeout(SENTINEL_TIMEOUT, self.query_primary(&*sentinel)).await
            {
                if current != address {
                    return primary
                        .upgrade()
                        .map_or((), |primary| primary.is_replaced.store(true, Relaxed));
                }
            } else if let Ok(Ok((next, _))) = timeout(SENTINEL_TIMEOUT, self.find_primary()).await {
                sentinel = next;
            }
        }
    }
}

impl Target {
    /// Connects to a cluster's node, or else to the primary or any seed.
    pub async fn open_connection(&self, node: Option<&NodeAddress>) -> Connected {
        match (self, node) {
            (Self::Given(connection, _), _) => Ok(Arc::clone(connection)),
            (Self::Url(target), Some(node)) => {
                target.connect_node(target.url.create_node_info(node)).await
            }
            (Self::Url(target), None) if target.url.sentinel_service.is_some() => {
                target.connect_primary().await
            }
            (Self::Url(target), None) => target.race_seeds(|seed| target.connect_node(seed)).await,
        }
    }

    /// Runs `exchange`, which fails once `timeout` has passed since the time that `get_start` returns.
    pub async fn limit_time<T>(
        &self,
        timeout: Duration,
        get_start: impl Fn() -> tokio::time::Instant,
        exchange: impl Future<Output = T>,
    ) -> Result<T, ConnectionError> {
        let mut exchange = std::pin::pin!(exchange);
        loop {
            let start = get_start();
            if let Ok(result) = tokio::time::timeout_at(start + timeout, &mut exchange).await {
                return Ok(result);
            } else if get_start() > start {
                continue;
            }
            // The reply may be here already, unread because this thread or the connection's runtime was
            // not running. So give the connection's runtime a little time of its own.
            let runtime =
                if let Self::Given(_, runtime) = self { runtime.get().cloned() } else { None };
            let grace = runtime
                .unwrap_or_else(tokio::runtime::Handle::current)
                .spawn(async move { tokio::time::sleep(timeout / 8).await });
            match select(&mut exchange, grace).await {
                Either::Left((result, _)) => return Ok(result),
                Either::Right(_) if get_start() > start => {}
                Either::Right(_) => return Err(ConnectionError::from_timeout(timeout)),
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
