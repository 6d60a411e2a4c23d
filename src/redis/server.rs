//! The public handle of a server: where it is, its timeout, and what decides without it.

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use ::redis::aio::ConnectionLike;
use tokio::sync::oneshot;

use super::batch::{CallOutcome, CallSettings, QueuedCall};
use super::connection::{Target, UrlTarget};
use super::router::Router;
use super::script::Call;
use crate::error::ConfigError;

/// Longer than any call should wait, and far from overflow.
const MAX_TIMEOUT: Duration = Duration::from_secs(86_400);

/// What decides while Redis does not answer.
///
/// ```
/// use atomic_limiter::redis::{Fallback, Server};
///
/// let server = Server::from_url("redis://127.0.0.1")?.with_fallback(Fallback::RefuseAll);
/// # Ok::<(), atomic_limiter::ConfigError>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fallback {
    /// The same policy, in this process alone, from the last state that it saw for the key.
    #[default]
    InProcess,
    /// Everything that could ever fit is granted.
    GrantAll,
    /// Everything is refused, with the advice to retry in a second.
    RefuseAll,
}

/// Redis or Valkey, with a timeout and a [`Fallback`]. Clones share the connections and the
/// knowledge of an outage.
///
/// Any of the `redis` crate's async connections converts into one too. Prefer a URL, since only then
/// can a connection that has stopped working be replaced.
///
/// ```
/// use atomic_limiter::redis::Server;
/// use std::time::Duration;
///
/// let server = Server::from_url("redis+sentinel://10.0.0.1:26379,10.0.0.2:26379/main")?
///     .with_timeout(Duration::from_millis(50))
///     .with_prefix("billing");
/// assert!(!server.with_fallback(atomic_limiter::redis::Fallback::GrantAll).is_degraded());
/// # Ok::<(), atomic_limiter::ConfigError>(())
/// ```
#[derive(Clone)]
pub struct Server {
    pub(super) router: Arc<Router>,
    pub(super) settings: Arc<CallSettings>,
    pub(super) fallback: Fallback,
}

impl<C: ConnectionLike + Clone + Send + Sync + 'static> From<C> for Server {
    fn from(connection: C) -> Self {
        Self::new(Target::Given(Arc::new(connection), OnceLock::new()))
    }
}

impl Server {
    fn new(target: Target) -> Self {
        let settings =
            CallSettings { timeout: Duration::from_millis(250), service_prefix: String::new() };
        Self {
            router: Router::new(target),
            settings: Arc::new(settings),
            fallback: Fallback::default(),
        }
    }

    /// A single node, a cluster or a Sentinel service, connected on first use and again whenever
    /// needed. The [module's page](super) lists the forms of the URL.
    ///
    /// # Errors
    /// If the URL is not valid. The message does not repeat it, since it may hold a password.
    pub fn from_url(url: &str) -> Result<Self, ConfigError> {
        Ok(Self::new(Target::Url(Box::new(UrlTarget::parse_url(url)?))))
    }

    /// Sets how long Redis may take to reply. The default is 250 ms.
    ///
    /// # Panics
    /// Where [`try_with_timeout`](Self::try_with_timeout) returns an error.
    #[must_use]
    #[track_caller]
    pub fn with_timeout(self, timeout: Duration) -> Self {
        self.try_with_timeout(timeout).unwrap_or_else(|error| panic!("{error}"))
    }

    /// As [`with_timeout`](Self::with_timeout).
    ///
    /// # Errors
    /// If `timeout` is 0.
    pub fn try_with_timeout(self, timeout: Duration) -> Result<Self, ConfigError> {
        if timeout.is_zero() {
            return Err(ConfigError::new("Redis timeout of 0", "Redis could never answer in time"));
        }
        let settings = CallSettings {
            timeout: timeout.min(MAX_TIMEOUT),
            service_prefix: self.settings.service_prefix.clone(),
        };
        Ok(Self { settings: Arc::new(settings), ..self })
    }

    /// Puts `prefix` and a colon before every key, which separates services that share a server.
    /// [`Server`] has an example.
    #[must_use]
    pub fn with_prefix(self, prefix: &str) -> Self {
        let service_prefix = prefix.trim().trim_end_matches(':').to_owned();
        Self {
            settings: Arc::new(CallSettings { timeout: self.settings.timeout, service_prefix }),
            ..self
        }
    }

    /// Sets what decides while Redis does not answer. [`Server`] has an example.
    #[must_use]
    pub fn with_fallback(self, fallback: Fallback) -> Self {
        Self { fallback, ..self }
    }

    /// Whether Redis, or a node of its cluster, has stopped answering, so that the fallback decides.
    /// [`Server`] has an example.
    pub fn is_degraded(&self) -> bool {
        self.router.is_degraded()
    }

    /// These settings, on the connections of a server with the same URL.
    #[cfg(feature = "http")]
    pub(crate) fn with_connections_of(self, other: &Self) -> Self {
        Self { router: Arc::clone(&other.router), ..self }
    }

    /// Queues `call` at once. The receiver fails if the fallback must decide.
    pub(super) fn submit_call(&self, call: Call) -> oneshot::Receiver<CallOutcome> {
        let (sender, receiver) = oneshot::channel();
        self.router.submit_call(QueuedCall {
            call,
            settings: Arc::clone(&self.settings),
            slot: None,
            redirected_at: None,
            sender,
        });
        receiver
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server")
            .field("timeout", &self.settings.timeout)
            .field("fallback", &self.fallback)
            .finish_non_exhaustive()
    }
}
