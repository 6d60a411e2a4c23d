//! Decides on one request: match the rules, build the charges, reserve them, and admit or reject it.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use smallvec::SmallVec;

use super::admission::{Admission, AdmissionDetails};
use super::charge::{Charge, ChargesDecision, OwnedCharge, Tightest, borrow_charges};
use super::deferred::{reserve_charges, wait_for_charges};
use super::rejection::{Rejection, RuleRefusal};
use super::reservation::{reserve_locally, reserve_single};
use super::rule::{CompiledRule, Plan, RequestPlans};
use super::rules::CompiledRules;
use crate::http::paths::routes::RouteMatches;
use crate::http::request::client_ip::contains_address;
use crate::http::request::field::RuleRequest;
use crate::http::request::head::RequestHead;
use crate::http::request::key::{KeyError, KeyValue};
use crate::http::state::client_key::ClientKey;
use crate::outcome::Denied;
use crate::rate::SECOND;
use crate::wait::BoxFuture;

pub type Outcome = Result<Admission, Box<Rejection>>;

pub enum Progress {
    Decided(Outcome),
    /// Dropping the future leaves no charge. Unless it `may_queue`, it waits only for Redis.
    Deferred {
        outcome: BoxFuture<'static, Outcome>,
        may_queue: bool,
    },
}

/// What a request's rules ask of it.
#[derive(Default)]
struct Charges<'a> {
    /// All of these are made, or none.
    enforced: SmallVec<[Charge<'a>; 2]>,
    details: Option<Box<AdmissionDetails>>,
}

impl CompiledRules {
    #[inline(always)]
    pub fn start_decision(self: &Arc<Self>, head: &RequestHead<'_>) -> Progress {
        if !self.has_single_charge {
            return self.decide_matching(head);
        }
        // The same steps, with a count that the compiler knows.
        let rule = &self.rules[0];
        let key = match rule.state.is_global {
            true => KeyValue::Everybody,
            false => match self.resolver.find_key(head) {
                Some(bits) => KeyValue::Address(bits),
                None => return Progress::Decided(Err(KeyError::MissingPeer.into())),
            },
        };
        let member = &rule.plan.get_members()[0];
        // It owns nothing, and the compiler would not inline its destructor.
        let mut charges = ManuallyDrop::new([Charge::new(
            rule,
            member,
            ClientKey::new(key, false),
            rule.compute_cost(head),
        )]);
        Progress::Decided(match reserve_single(&mut charges, self.needs_status) {
            Ok(tightest) => Ok(self.admit_request::<false>(&mut *charges, tightest, None)),
            Err(refusal) => Err(reject_charges(&ManuallyDrop::into_inner(charges), refusal)),
        })
    }

    #[inline(never)]
    fn decide_matching(self: &Arc<Self>, head: &RequestHead<'_>) -> Progress {
        let plans = RequestPlans::new();
        let mut charges = Charges::default();
        if let Err(rejection) =
            self.visit_rules(head, |rule, request| charges.add_rule(rule, request, &plans))
        {
            return Progress::Decided(Err(rejection));
        }
        let Charges { enforced, details } = &mut charges;
        let has_dry_runs = details.as_ref().is_some_and(|details| !details.dry_runs.is_empty());
        let is_remote = self.rules[0].state.is_remote() && (has_dry_runs || !enforced.is_empty());
        if !is_remote && !enforced.iter().any(Charge::has_waiters) {
            let decision = match enforced.as_mut_slice().try_into() {
                Ok(single) => reserve_single(single, self.needs_status),
                Err(_) => reserve_locally(enforced, 0, self.needs_status),
            };
            match decision {
                Err((index, denied)) if denied.wait <= enforced[index].rule.source.max_wait => {}
                Err(refusal) => return Progress::Decided(Err(reject_charges(enforced, refusal))),
                Ok(tightest) => {
                    details.iter_mut().for_each(|details| details.run_dry_runs());
                    return Progress::Decided(Ok(self.admit_request::<true>(
                        enforced,
                        tightest,
                        details.take(),
                    )));
                }
            }
        }
        let may_queue = enforced.iter().any(|charge| charge.rule.source.max_wait > 0);
        let (rules, owned) =
            (Arc::clone(self), enforced.iter_mut().map(Charge::take_owned).collect());
        Progress::Deferred {
            outcome: Box::pin(rules.decide_deferred(owned, details.take())),
            may_queue,
        }
    }

    /// Visits each rule that applies to the request.
    #[inline(always)]
    pub fn visit_rules<'a>(
        &'a self,
        head: &RequestHead<'_>,
        mut visit: impl FnMut(&'a Arc<CompiledRule>, RuleRequest<'_>) -> Result<(), Box<Rejection>>,
    ) -> Result<(), Box<Rejection>> {
        if !self.exempt_networks.is_empty()
            && let Some(client) = self.resolver.find_client(head)
            && client.is_certain
            && contains_address(&self.exempt_networks, client.address)
        {
            return Ok(());
        }
        let mut variants = Vec::new();
        let mut matches = RouteMatches::new();
        let found =
            self.routes.find_matches(head.method, || head.get_path(), &mut variants, &mut matches);
        found.map_err(|_| Rejection::PathTooLong)?;
        for matches in matches.chunk_by(|first, second| first.rule_index == second.rule_index) {
            let (rule, request) = (
                &self.rules[matches[0].rule_index],
                RuleRequest { head, resolver: &self.resolver, matches },
            );
            if rule.applies_to(request) {
                visit(rule, request)?;
            }
        }
        Ok(())
    }

    async fn decide_deferred(
        self: Arc<Self>,
        charges: Vec<OwnedCharge>,
        mut details: Option<Box<AdmissionDetails>>,
    ) -> Outcome {
        let mut charges = borrow_charges(&charges);
        let is_queued = !self.rules[0].state.is_remote() || charges.iter().any(Charge::has_waiters);
        let attempt: Option<ChargesDecision> =
            if is_queued { None } else { Some(reserve_charges(&mut charges, 0).await) };
        let is_final = |decision: &ChargesDecision| {
            decision
                .err()
                .is_none_or(|(index, denied)| denied.wait > charges[index].rule.source.max_wait)
        };
        let decision = match attempt.filter(is_final) {
            Some(decision) => decision,
            None => wait_for_charges(&mut charges).await,
        };
        let tightest: Tightest = decision.map_err(|refusal| reject_charges(&charges, refusal))?;
        if let Some(details) = &mut details {
            for charges in std::mem::take(&mut details.dry_runs) {
                let mut charges = borrow_charges(&charges);
                let max_wait = charges[0].rule.source.max_wait;
                let decision = reserve_charges(&mut charges, max_wait).await;
                details.record_dry_run(&mut charges, decision);
            }
        }
        Ok(self.admit_request::<true>(
            &mut charges,
            tightest.filter(|_| self.needs_status),
            details,
        ))
    }
}

impl<'a> Charges<'a> {
    /// Adds the rule's charges for each of the request's keys.
    #[inline(always)]
    fn add_rule(
        &mut self,
        rule: &'a Arc<CompiledRule>,
        request: RuleRequest<'_>,
        plans: &'a RequestPlans,
    ) -> Result<(), Box<Rejection>> {
        let (start, permits) = (self.enforced.len(), rule.compute_cost(request.head));
        let (mut refusal, mut is_limited) = (None, false);
        let keys = rule.key.visit_keys(
            request,
            #[inline(always)]
            |value| {
                let key = rule.state.create_key(value);
                let plan = rule.select_plan(key.local, request.head, plans);
                is_limited |= matches!(plan, Plan::Rates(_));
                if matches!(plan, Plan::Closed) || rule.source.max_concurrent.is_some() {
                    refusal = refusal.take().or_else(|| self.start_request(rule, plan, key.local));
                }
                for member in plan.get_members() {
                    let is_first = self.enforced.len() == start;
                    self.enforced.push(Charge {
                        is_first,
                        ..Charge::new(rule, member, key.clone(), permits)
                    });
                }
            },
        );
        match (keys, refusal) {
            (Ok(()), None) if !rule.source.dry_run && self.enforced.len() > start => Ok(()),
            (keys, refusal) => {
                self.finish_unusual_rule(rule, start, keys.map(|()| is_limited), refusal)
            }
        }
    }

    /// Counts the request as in flight, unless the plan is closed or the key has too many.
    fn start_request(
        &mut self,
        rule: &Arc<CompiledRule>,
        plan: &Plan,
        key: u128,
    ) -> Option<RuleRefusal> {
        let refuse =
            |denied| Some(RuleRefusal { rule: Arc::clone(rule), member: None, key, denied });
        let max_count = match plan {
            Plan::Closed => return refuse(Denied::FOREVER),
            Plan::Unlimited => return None,
            Plan::Rates(_) => rule.source.max_concurrent?,
        };
        let Some(request) =
            rule.state.in_flight.get_or_init(Arc::default).try_start_request(key, max_count)
        else {
            // Nothing tells when another request will end.
            return refuse(Denied { wait: SECOND });
        };
        self.details.get_or_insert_default().in_flight.push(request);
        None
    }

    /// For a rule that has refused, is a dry run, or has no rate. Its charges are those from `start` on.
    #[inline(never)]
    fn finish_unusual_rule(
        &mut self,
        rule: &Arc<CompiledRule>,
        start: usize,
        is_limited: Result<bool, KeyError>,
        refusal: Option<RuleRefusal>,
    ) -> Result<(), Box<Rejection>> {
        let charges: Vec<_> =
            self.enforced.drain(start..).map(|mut charge| charge.take_owned()).collect();
        match (is_limited, refusal, rule.source.dry_run) {
            (Err(error), _, false) => return Err(error.into()),
            (_, Some(refusal), false) => return Err(Box::new(Rejection::Refused(refusal))),
            // A dry run must not fail requests, but it logs the error.
            (Err(error), ..) => drop(Box::<Rejection>::from(error)),
            (_, Some(refusal), true) => {
                self.details.get_or_insert_default().dry_run_refusals.push(refusal)
            }
            (Ok(false), ..) => {}
            _ if charges.is_empty() => {
                self.details.get_or_insert_default().rules_without_rate.push(Arc::clone(rule))
            }
            _ => self.details.get_or_insert_default().dry_runs.push(charges),
        }
        Ok(())
    }
}

#[inline(never)]
fn reject_charges(charges: &[Charge<'_>], refusal: (usize, Denied)) -> Box<Rejection> {
    Box::new(Rejection::Refused(RuleRefusal::from_charges(charges, refusal)))
}
