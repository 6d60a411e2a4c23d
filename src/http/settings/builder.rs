//! Collects a rule set's settings.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use ::http::Response;
use bytes::Bytes;

use super::rule::Rule;
use crate::clock::Timer;
use crate::http::request::head::{Extractor, RequestHead};
use crate::http::response::fields::Headers;
use crate::http::response::refusal::{Refusal, Responder};
use crate::http::state::timer::RuleClock;

/// What both a file and code can set.
#[derive(Clone, Default)]
pub struct Settings {
    pub rules: Vec<Rule>,
    pub exempt: Vec<String>,
    pub trusted_proxies: Vec<String>,
    pub forwarded_header: Option<String>,
    pub ipv6_prefix: Option<u8>,
    pub headers: Option<Headers>,
    #[cfg(feature = "redis")]
    pub redis: Option<crate::redis::Server>,
    pub redis_location: RedisLocation,
}

/// Where the file keeps its state, so that a reload can tell whether that has changed.
#[derive(Clone, Default, PartialEq)]
pub struct RedisLocation {
    pub url: Option<String>,
    pub prefix: Option<String>,
}

/// Builds a [`RateLimitLayer`](crate::http::RateLimitLayer) or a [`RuleSet`](crate::http::RuleSet). It can do all that a [`Config`](crate::http::Config) can, and more.
///
/// ```
/// use atomic_limiter::http::{Key, RateLimitLayer, Rule};
/// use atomic_limiter::{Rate, TokenBucket};
///
/// let uploads = Rule::new("/upload/**", TokenBucket::new(Rate::per_minute(600)))
///     .key(Key::header("x-api-key"))
///     .cost(|request| if request.method == "PUT" { 10 } else { 1 });
/// let layer = RateLimitLayer::builder().rule(uploads).exempt("/upload/status").build()?;
/// # Ok::<(), atomic_limiter::ConfigError>(())
/// ```
///
/// Behind a proxy, with responses of your own:
///
/// ```
/// use atomic_limiter::http::{Headers, Key, RateLimitLayer, Rule};
/// use atomic_limiter::{ManualClock, Rate, TokenBucket};
///
/// let rules = RateLimitLayer::builder()
///     .rule(Rule::new("/**", TokenBucket::new(Rate::per_second(10))).key(Key::ip()))
///     .peer(|request| request.extensions.get::<std::net::IpAddr>().copied())
///     .trusted_proxy("10.0.0.0/8")
///     .forwarded_header("forwarded")
///     .ipv6_prefix(64)
///     .headers(Headers::XRateLimit)
///     .on_refusal(|refusal| {
///         http::Response::builder().status(429).body(format!("{} is exhausted", refusal.rule)).unwrap()
///     })
///     .with_status_extension()
///     .clock(ManualClock::new())
///     .build_rule_set()?;
/// # Ok::<(), atomic_limiter::ConfigError>(())
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Builder {
    /// A reload replaces these.
    pub(crate) file: Option<Settings>,
    pub(crate) code: Settings,
    pub(crate) peer: Option<Extractor<Option<IpAddr>>>,
    pub(crate) responder: Option<Responder>,
    pub(crate) clock: RuleClock,
    pub(crate) exposes_status: bool,
}

impl Builder {
    /// Adds a rule. Every rule that matches a request applies to it. [`Builder`] has an example.
    pub fn rule(mut self, rule: Rule) -> Self {
        self.code.rules.push(rule);
        self
    }

    /// Frees the paths that match a pattern, or the clients at an address or in a network, from
    /// every rule. [`Builder`] has an example.
    pub fn exempt(mut self, pattern: impl Into<String>) -> Self {
        self.code.exempt.push(pattern.into());
        self
    }

    /// Believes the forwarding header from an address, or a network such as `10.0.0.0/8`. With `unix`, it believes
    /// any peer that has no address, as on a Unix socket.
    /// [`Builder`] has an example.
    pub fn trusted_proxy(mut self, network: impl Into<String>) -> Self {
        self.code.trusted_proxies.push(network.into());
        self
    }

    /// Sets the one header that is read from trusted proxies. The default is `X-Forwarded-For`.
    /// [`Builder`] has an example.
    pub fn forwarded_header(mut self, name: impl Into<String>) -> Self {
        self.code.forwarded_header = Some(name.into());
        self
    }

    /// Sets how many leading bits of an IPv6 address make one client. The default is 56.
    /// [`Builder`] has an example.
    pub fn ipv6_prefix(mut self, bits: u8) -> Self {
        self.code.ipv6_prefix = Some(bits);
        self
    }

    /// Chooses the response fields. [`Builder`] has an example.
    pub fn headers(mut self, headers: Headers) -> Self {
        self.code.headers = Some(headers);
        self
    }

    /// Finds the peer's address on a server that keeps it in its own way, as tonic does.
    /// [`Builder`] has an example.
    pub fn peer(
        self,
        peer: impl Fn(&RequestHead<'_>) -> Option<std::net::IpAddr> + Send + Sync + 'static,
    ) -> Self {
        Self { peer: Some(Arc::new(peer)), ..self }
    }

    /// Makes the response to a refused request, other than a gRPC call. The layer adds
    /// `Retry-After` and its fields. [`Builder`] has an example.
    pub fn on_refusal<B: Into<Bytes>>(
        self,
        respond: impl Fn(&Refusal<'_>) -> Response<B> + Send + Sync + 'static,
    ) -> Self {
        Self { responder: Some(Arc::new(move |refusal| respond(refusal).map(Into::into))), ..self }
    }

    /// Sets the clock, such as a [`ManualClock`](crate::ManualClock) in a test.
    pub fn clock(self, clock: impl Timer + Send + 'static) -> Self {
        Self { clock: RuleClock(Some(Arc::new(clock))), ..self }
    }

    /// Shares every rule with the other replicas that use this server.
    ///
    /// ```
    /// use atomic_limiter::{http::RateLimitLayer, redis::Server};
    ///
    /// let builder = RateLimitLayer::builder().redis(Server::from_url("redis://127.0.0.1")?);
    /// # Ok::<(), atomic_limiter::ConfigError>(())
    /// ```
    #[cfg(feature = "redis")]
    pub fn redis(mut self, server: impl Into<crate::redis::Server>) -> Self {
        self.code.redis = Some(server.into());
        self
    }

    /// Puts a [`RuleStatus`](crate::http::RuleStatus) in the extensions of each request that a rule
    /// grants. That costs an allocation, so it is off by default.
    pub fn with_status_extension(self) -> Self {
        Self { exposes_status: true, ..self }
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rules: Vec<_> =
            self.file.iter().chain([&self.code]).flat_map(|settings| &settings.rules).collect();
        f.debug_struct("Builder").field("rules", &rules).finish_non_exhaustive()
    }
}
