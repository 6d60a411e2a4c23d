//! The rules of one service, whatever its framework: deciding, reloading and inspecting.

use std::fmt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex};

use ::http::{Response, StatusCode};
use arc_swap::ArcSwap;
use bytes::Bytes;

use super::admission::Admission;
use super::decision::{Outcome, Progress};
use super::rejection::{Rejection, RuleRefusal};
use super::rules::CompiledRules;
use super::telemetry::{MISSING_PEER, RefusalLog};
use crate::error::ConfigError;
use crate::http::request::head::RequestHead;
use crate::http::response::fields::ResponseFields;
use crate::http::response::refusal::{
    Refusal, Responder, create_error_response, create_refusal_response,
};
use crate::http::settings::builder::Builder;
use crate::http::settings::config::Config;
use crate::http::settings::rule::Rule;
use crate::http::state::client_key::ClientKey;
use crate::outcome::Denied;
use crate::sync::lock_mutex;

/// Rate-limit rules and their state, with no framework in the interface. Clones share everything.
///
/// The tower layer and the actix-web middleware are shells around it. Another server needs this much:
///
/// ```
/// use atomic_limiter::http::{Decision, RequestHead, RuleSet};
/// use http::{HeaderMap, Method, StatusCode};
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let rules = RuleSet::from_config(toml::from_str("rule = [{ path = '/**', rate = '100/s', key = 'ip' }]")?)?;
/// let (uri, headers, peer) = ("/items".parse()?, HeaderMap::new(), "192.0.2.1".parse().ok());
/// match rules.decide_request(&RequestHead::new(&Method::GET, &uri, &headers, peer)).await {
///     Decision::Granted(admission) => {
///         let mut response_headers = HeaderMap::new();
///         admission.finish_response(StatusCode::OK, None, &mut response_headers).await;
///         assert!(response_headers.contains_key("ratelimit"));
///     }
///     Decision::Refused(response) => println!("send {response:?}"),
/// }
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct RuleSet(Arc<SharedRules>);

struct SharedRules {
    /// Used until the first reload, so that a set that is never reloaded pays for no swap.
    initial: Arc<CompiledRules>,
    is_reloaded: AtomicBool,
    current: ArcSwap<CompiledRules>,
    responder: Option<Responder>,
    log: RefusalLog,
    /// Its lock keeps reloads apart.
    builder: Mutex<Builder>,
}

/// What to do with a request. [`RuleSet`] has an example.
#[derive(Debug)]
pub enum Decision {
    /// Serve it.
    Granted(Admission),
    /// Send this response.
    Refused(Box<Response<Bytes>>),
}

/// How many requests one rule has granted and refused. In a dry run, `refused` counts those that
/// it would have.
///
/// ```
/// use atomic_limiter::{Rate, TokenBucket, http::RateLimitLayer};
///
/// let layer = RateLimitLayer::new(TokenBucket::new(Rate::per_second(100)));
/// for counts in layer.counts() {
///     println!("{}: {} granted, {} refused", counts.rule, counts.granted, counts.refused);
/// }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RuleCounts<'a> {
    /// The rule's name.
    pub rule: &'a str,
    /// The requests that were charged to it.
    pub granted: u64,
    /// The refused requests for which it had the longest wait.
    pub refused: u64,
}

impl RuleSet {
    /// The rules of a configuration file. [`Builder::build_rule_set`] makes one from code.
    ///
    /// # Errors
    /// Naming the rule or setting, and the cause.
    pub fn from_config(config: Config) -> Result<Self, ConfigError> {
        config.into_builder()?.build_rule_set()
    }

    fn from_builder(builder: Builder) -> Result<Self, ConfigError> {
        let initial = Arc::new(CompiledRules::new(&builder, None)?);
        initial.activate_rules();
        Ok(Self(Arc::new(SharedRules {
            current: ArcSwap::new(Arc::clone(&initial)),
            initial,
            is_reloaded: AtomicBool::new(false),
            responder: builder.responder.clone(),
            log: RefusalLog::new(builder.clock.clone()),
            builder: Mutex::new(builder),
        })))
    }

    /// Replaces the file's settings, on all clones at once. A rule that is still there keeps its
    /// clients' state. The [module's page](crate::http#reloading) has an example.
    ///
    /// Whatever was added in code to a [`Config`]'s builder stays. If the set was built without a
    /// config, its rules are replaced, except for those with a closure.
    ///
    /// # Errors
    /// Naming the rule or setting, and the cause. Nothing has changed then.
    pub fn reload_config(&self, config: Config) -> Result<(), ConfigError> {
        let mut builder = lock_mutex(&self.0.builder);
        let mut next = Builder { file: config.into_builder()?.file, ..builder.clone() };
        if builder.file.is_none() {
            next.code.rules.retain(Rule::has_closure);
        }
        let previous = self.0.current.load_full();
        let compiled = Arc::new(CompiledRules::new(&next, Some(&previous))?);
        compiled.activate_rules();
        self.0.current.store(Arc::clone(&compiled));
        // Pairs with the load in `with_rules`.
        self.0.is_reloaded.store(true, Release);
        compiled.clear_removed_rates(&previous);
        *builder = next;
        Ok(())
    }

    /// Charges the request to every rule that applies, waiting if a rule allows that.
    /// [`RuleSet`] has an example.
    pub async fn decide_request(&self, request: &RequestHead<'_>) -> Decision {
        let outcome = match self.start_decision(request) {
            Progress::Decided(outcome) => outcome,
            Progress::Deferred { outcome, .. } => outcome.await,
        };
        self.conclude_decision(outcome, request)
    }

    #[inline(always)]
    pub(crate) fn start_decision(&self, request: &RequestHead<'_>) -> Progress {
        self.with_rules(
            #[inline(always)]
            |rules| rules.start_decision(request),
        )
    }

    /// Runs `operation` on the rules in force.
    #[inline(always)]
    pub(crate) fn with_rules<T>(&self, operation: impl FnOnce(&Arc<CompiledRules>) -> T) -> T {
        let reloaded = self.0.is_reloaded.load(Acquire).then(|| self.0.current.load());
        operation(reloaded.as_deref().unwrap_or(&self.0.initial))
    }

    /// Logs what is to be logged, and makes the response to a request that is not served.
    #[inline(never)]
    pub(crate) fn conclude_decision(
        &self,
        outcome: Outcome,
        request: &RequestHead<'_>,
    ) -> Decision {
        let create_error = |status, text| create_error_response(request, status, text);
        Decision::Refused(Box::new(match outcome.map_err(|rejection| *rejection) {
            Ok(mut admission) => {
                let refusals = admission
                    .details
                    .iter_mut()
                    .flat_map(|details| details.dry_run_refusals.drain(..));
                refusals.for_each(|refusal| self.record_refusal(&refusal, request));
                return Decision::Granted(admission);
            }
            Err(Rejection::Refused(refusal)) => self.create_refusal(refusal, request),
            Err(Rejection::MissingPeer) => {
                create_error(StatusCode::INTERNAL_SERVER_ERROR, MISSING_PEER)
            }
            Err(Rejection::TooManyValues) => {
                create_error(StatusCode::BAD_REQUEST, "A field has too many different values\n")
            }
            Err(Rejection::PathTooLong) => {
                create_error(StatusCode::URI_TOO_LONG, "The path is too long and irregular\n")
            }
        }))
    }

    fn record_refusal(&self, refusal: &RuleRefusal, request: &RequestHead<'_>) {
        self.0.log.record_refusal(&refusal.rule, request, refusal.denied);
        if refusal.rule.key.has_public_text() {
            refusal
                .rule
                .state
                .record_key_name(refusal.key, || self.find_key_text(refusal, request));
        }
    }

    /// Reads the key again, so that a request which is granted need not keep its text.
    fn find_key_text(&self, refusal: &RuleRefusal, head: &RequestHead<'_>) -> String {
        let mut text = None;
        let _matched_before = self.with_rules(|rules| {
            rules.visit_rules(head, |rule, request| {
                if rule.name == refusal.rule.name {
                    let _read_before = rule.key.visit_keys(request, |value| {
                        text = text.take().or((ClientKey::new(value, false).local == refusal.key)
                            .then(|| value.to_text()));
                    });
                }
                Ok(())
            })
        });
        text.unwrap_or_else(|| ClientKey::from_local(refusal.key).format_label())
    }

    fn create_refusal(&self, refused: RuleRefusal, request: &RequestHead<'_>) -> Response<Bytes> {
        self.record_refusal(&refused, request);
        let (responder, RuleRefusal { rule, member, denied, .. }) =
            (self.0.responder.as_ref(), &refused);
        let key = &responder.map(|_| self.find_key_text(&refused, request)).unwrap_or_default();
        let rate = member.as_ref().map(|member| member.policy.get_rate());
        let refusal =
            Refusal { request, rule: rule.name, rate, key, retry_after: denied.retry_after() };
        let mut response = create_refusal_response(&refusal, responder);
        if let Some(template) = member.as_ref().map(|member| Arc::clone(&member.template)) {
            let reset_after = if *denied == Denied::FOREVER { 0 } else { denied.wait };
            ResponseFields { template, remaining: 0, reset_after }
                .write_fields(response.headers_mut());
        }
        response
    }

    /// Each rule's counts since it was added. [`RuleCounts`] has an example.
    pub fn iter_counts(&self) -> impl Iterator<Item = RuleCounts<'_>> {
        self.0.current.load().rules.clone().into_iter().map(|rule| {
            let [granted, refused] = rule.state.counts.each_ref().map(|count| count.load(Relaxed));
            RuleCounts { rule: rule.name, granted, refused }
        })
    }

    /// As [`RedisLimiter::check_connection`](crate::redis::RedisLimiter::check_connection), which has an
    /// example, for every rule. It succeeds if the rules are not on Redis.
    ///
    /// # Errors
    /// With the cause, if any decision fails.
    #[cfg(feature = "redis")]
    pub async fn check_connection(&self) -> Result<(), crate::redis::ConnectionError> {
        let rules = self.0.current.load_full();
        let backends: Vec<_> = rules
            .rules
            .iter()
            .flat_map(|rule| crate::http::state::remote::collect_backends(&rule.rates))
            .collect();
        let checks = backends.iter().map(crate::redis::backend::RedisBackend::check_connection);
        futures_util::future::try_join_all(checks).await.map(drop)
    }

    /// As [`Server::is_degraded`](crate::redis::Server::is_degraded), if the rules are on Redis.
    #[cfg(feature = "redis")]
    pub fn is_degraded(&self) -> bool {
        self.0.current.load().redis.as_ref().is_some_and(crate::redis::Server::is_degraded)
    }

    /// Updates the metrics for table size, overflow and the Redis fallback. Decisions do so only
    /// now and then, so call it before a scrape.
    ///
    /// ```
    /// use atomic_limiter::{Rate, TokenBucket, http::RateLimitLayer};
    ///
    /// RateLimitLayer::per_ip(TokenBucket::new(Rate::per_minute(60))).report_metrics();
    /// ```
    #[cfg(feature = "metrics")]
    pub fn report_metrics(&self) {
        self.0.current.load().rules.iter().for_each(|rule| rule.report_gauges());
    }
}

impl Builder {
    /// Checks the settings and builds the rule set, for any framework. [`Builder`] has an example.
    ///
    /// # Errors
    /// Naming the rule or setting, and the cause.
    pub fn build_rule_set(self) -> Result<RuleSet, ConfigError> {
        RuleSet::from_builder(self)
    }
}

impl fmt::Debug for RuleSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RuleSet").field(&self.iter_counts().collect::<Vec<_>>()).finish()
    }
}
