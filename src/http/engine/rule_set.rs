//! The rules of one service, whatever its framework: deciding, reloading and inspecting.

use std::fmt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex};

use ::http::{Response, StatusCode};
use arc_swap::ArcSwap;
use bytes::Bytes;

use super::admission::Admission;
use super::compile::{CompiledRule, CompiledRules};
use super::decision::{MemberCharge, Outcome, RuleCharge};
use super::telemetry::{MISSING_PEER, RefusalLog};
use crate::algorithm::QuotaStatus;
use crate::error::ConfigError;
use crate::http::response::fields::ResponseFields;
use crate::http::response::refusal::{
    Refusal, Responder, create_refusal_response, create_text_response,
};
use crate::http::{Builder, Config, RequestHead};
use crate::outcome::{Denied, Status};
use crate::sync::lock_mutex;
use crate::wait::BoxFuture;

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

pub(crate) enum Progress {
    Decided(Decision),
    /// The request waits for a permit or for Redis. Dropping the future leaves no charge.
    Deferred(BoxFuture<'static, Outcome>),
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

    pub(crate) fn from_builder(builder: Builder) -> Result<Self, ConfigError> {
        let initial = Arc::new(CompiledRules::new(&builder, None)?);
        initial.activate_rules(true);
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
            next.code.rules.retain(crate::http::Rule::has_closure);
        }
        let previous = self.0.current.load_full();
        let compiled = Arc::new(CompiledRules::new(&next, Some(&previous))?);
        compiled.activate_rules(false);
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
        match self.start_decision(request) {
            Progress::Decided(decision) => decision,
            Progress::Deferred(outcome) => self.conclude_decision(outcome.await, request),
        }
    }

    #[inline(always)]
    pub(crate) fn start_decision(&self, request: &RequestHead<'_>) -> Progress {
        self.with_rules(
            #[inline(always)]
            |rules| self.start_decision_under(rules, request),
        )
    }

    /// Runs `operation` on the rules in force.
    #[inline(always)]
    pub(crate) fn with_rules<T>(&self, operation: impl FnOnce(&Arc<CompiledRules>) -> T) -> T {
        let reloaded = self.0.is_reloaded.load(Acquire).then(|| self.0.current.load());
        operation(reloaded.as_deref().unwrap_or(&self.0.initial))
    }

    #[inline(always)]
    pub(crate) fn start_decision_under(
        &self,
        rules: &Arc<CompiledRules>,
        request: &RequestHead<'_>,
    ) -> Progress {
        match rules.decide_now(request) {
            Ok(outcome) => Progress::Decided(self.conclude_decision(outcome, request)),
            Err(charges) => {
                let rules = Arc::clone(rules);
                Progress::Deferred(Box::pin(async move { rules.decide_deferred(&charges).await }))
            }
        }
    }

    #[inline(always)]
    pub(crate) fn conclude_decision(
        &self,
        outcome: Outcome,
        request: &RequestHead<'_>,
    ) -> Decision {
        match outcome {
            Outcome::Granted(admission) if admission.details.is_none() => {
                Decision::Granted(admission)
            }
            outcome => self.report_outcome(outcome, request),
        }
    }

    #[inline(never)]
    fn report_outcome(&self, outcome: Outcome, request: &RequestHead<'_>) -> Decision {
        Decision::Refused(Box::new(match outcome {
            Outcome::Granted(admission) => {
                for (rule, denied) in
                    admission.details.iter().flat_map(|details| &details.dry_run_refusals)
                {
                    self.0.log.record_refusal(rule, request, *denied);
                }
                return Decision::Granted(admission);
            }
            Outcome::Refused(rule, template, denied) => {
                self.0.log.record_refusal(&rule, request, denied);
                let refusal =
                    Refusal { request, rule: rule.name, retry_after: denied.retry_after() };
                let mut response = create_refusal_response(&refusal, self.0.responder.as_ref());
                let reset_after = if denied == Denied::FOREVER { 0 } else { denied.wait };
                ResponseFields { template, remaining: 0, reset_after }
                    .write_fields(response.headers_mut());
                response
            }
            Outcome::MissingPeer => {
                create_text_response(StatusCode::INTERNAL_SERVER_ERROR, MISSING_PEER)
            }
            Outcome::PathTooLong => create_text_response(
                StatusCode::URI_TOO_LONG,
                "The path is too long and irregular\n",
            ),
        }))
    }

    /// The named rule, and a charge of nothing for each client that `key` may mean.
    fn find_clients(
        &self,
        rule_name: &str,
        key: &str,
    ) -> Option<(Arc<CompiledRule>, Vec<RuleCharge>)> {
        let rules = self.0.current.load();
        let rule_index = rules.rules.iter().position(|rule| rule.name == rule_name.trim())?;
        let rule = &rules.rules[rule_index];
        let keys = rule.parse_keys(key, &rules.resolver).into_iter();
        let charges = keys.map(|key| RuleCharge {
            rule_index,
            permits: 0,
            plan: rule.overrides.get(&key.local).cloned(),
            key,
        });
        Some((Arc::clone(rule), charges.collect()))
    }

    /// One client's status under the rule with this name. `key` is an address or a header's value,
    /// and is ignored for a global rule. The [module's page](crate::http#inspection) has an example.
    ///
    /// `None` if there is no such rule, or `key` is unlimited or cannot be one of the rule's keys.
    pub async fn get_key_status(&self, rule: &str, key: &str) -> Option<Status> {
        let (rule, charges) = self.find_clients(rule, key)?;
        let mut statuses = Vec::new();
        for charge in &charges {
            let mut merged: Option<QuotaStatus> = None;
            for member in MemberCharge::iter_members(&rule, charge).collect::<Vec<_>>() {
                let status = load_member_quota(member).await;
                merged = Some(merged.map_or(status, |merged| merged.merge_with(status)));
            }
            // A selected plan may have more rates than the rule, or another algorithm.
            let is_selected = rule.source.policy_selector.is_some() && charge.plan.is_none();
            let selected = is_selected.then(|| rule.rates.collect_local_quotas(&charge.key.local));
            let selected = selected.into_iter().flatten().reduce(QuotaStatus::merge_with);
            statuses.push(selected.or(merged)?.to_status());
        }
        statuses.iter().find(|status| !status.reset_after.is_zero()).or(statuses.first()).copied()
    }

    /// Forgets what one client has used under the rule with this name. Returns whether the rule and
    /// the key are valid and, on Redis, whether the server confirmed it. The
    /// [module's page](crate::http#inspection) has an example.
    pub async fn reset_key(&self, rule: &str, key: &str) -> bool {
        let Some((rule, charges)) = self.find_clients(rule, key) else { return false };
        #[cfg_attr(not(feature = "redis"), expect(unused_mut))]
        let mut is_confirmed = !charges.is_empty();
        for charge in &charges {
            rule.rates.visit_tables(|table| table.reset(&charge.key.local));
            #[cfg(feature = "redis")]
            if let Some(remote) = &rule.state.redis {
                let keys = remote.collect_keys(&rule.rates, &charge.key);
                for reset in keys.iter().map(|key| key.reset_key()).collect::<Vec<_>>() {
                    is_confirmed &= reset.await;
                }
            }
        }
        is_confirmed
    }

    /// Each rule's counts since it was added. [`RuleCounts`] has an example.
    pub fn iter_counts(&self) -> impl Iterator<Item = RuleCounts<'_>> {
        self.0.current.load().rules.clone().into_iter().map(|rule| {
            let [granted, refused] =
                rule.state.telemetry.counts.each_ref().map(|count| count.load(Relaxed));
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

async fn load_member_quota(member: MemberCharge<'_>) -> QuotaStatus {
    #[cfg(feature = "redis")]
    if let Some(key) = member.select_remote() {
        return key.load_quota().await;
    }
    crate::limiter::limit::Limit::get_quota(&member.select_local())
}

impl fmt::Debug for RuleSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RuleSet").field(&self.iter_counts().collect::<Vec<_>>()).finish()
    }
}
