//! A node client: one node's connection, its queue of calls, and whether it is answering.
//!
//! A call goes at once if no batch is in flight. Otherwise calls gather until a batch is full, the
//! last reply has come, or a millisecond has passed. After a large batch they gather until there are as
//! many again, since its callers return one by one and each script call has a fixed cost.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::task::Poll;
use std::time::Duration;

use tokio::sync::{OnceCell, mpsc};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::instrument::WithSubscriber;

use super::batch::{Batch, Lane};
use super::connection::Connected;
use super::driver::spawn_task;
use super::error::ConnectionError;
use super::queued::{CallOutcome, CallSettings, QueuedCall};
use super::router::Router;
use super::script::{Call, Operation};
use super::url::NodeAddress;
use crate::sync::lock_mutex;

/// They bound how long one script holds the server.
const MAX_BATCH_CALLS: usize = 128;
const MAX_BATCH_MEMBERS: usize = 256;

const MIN_LARGE_BATCH_CALLS: usize = 16;
const MAX_BATCHES_IN_FLIGHT: usize = 64;
const MAX_QUEUED_CALLS: usize = 65_536;
const MAX_GATHER_TIME: Duration = Duration::from_millis(1);
const PROBE_INTERVAL: Duration = Duration::from_millis(200);

/// One attempt to connect, which the batches in flight share.
pub type Link = Arc<OnceCell<Connected>>;

pub struct Node {
    pub address: Option<NodeAddress>,
    router: Weak<Router>,
    pub link: Mutex<Link>,
    pub replied_at: Mutex<Instant>,
    /// How far the server's clock was last ahead of this system's, wrapping.
    pub server_lead: AtomicU64,
    /// Whether there is an outage. It guards no other data.
    is_down: AtomicBool,
    outage: Mutex<Option<Outage>>,
}

struct Outage {
    cause: ConnectionError,
    /// The latest call's, which the probe uses.
    settings: Arc<CallSettings>,
}

pub struct NodeClient {
    pub node: Arc<Node>,
    sender: mpsc::Sender<QueuedCall>,
}

impl NodeClient {
    /// The task ends when the client is dropped and its calls are done.
    pub fn spawn_client(router: &Arc<Router>, address: Option<NodeAddress>) -> Arc<Self> {
        let (sender, receiver) = mpsc::channel(MAX_QUEUED_CALLS);
        let node = Arc::new(Node {
            address,
            router: Arc::downgrade(router),
            link: Mutex::default(),
            replied_at: Mutex::new(Instant::now()),
            server_lead: AtomicU64::new(0),
            is_down: AtomicBool::new(false),
            outage: Mutex::new(None),
        });
        spawn_task(Arc::clone(&node).dispatch_calls(receiver));
        Arc::new(Self { node, sender })
    }

    pub fn enqueue_call(&self, queued: QueuedCall) {
        if let Some(cause) = self.node.find_outage(&queued) {
            queued.fail_call(cause);
        } else if let Err(error) = self.sender.try_send(queued) {
            error.into_inner().fail_call(ConnectionError::from_outage(format_args!(
                "{MAX_QUEUED_CALLS} calls are already waiting for Redis"
            )));
        }
    }
}

impl Node {
    pub fn is_down(&self) -> bool {
        self.is_down.load(Relaxed)
    }

    /// Why the call is not to be sent. A check always is.
    fn find_outage(&self, queued: &QueuedCall) -> Option<ConnectionError> {
        if !self.is_down() || queued.call.operation == Operation::Check {
            return None;
        }
        let mut outage = lock_mutex(&self.outage);
        let Outage { cause, settings } = outage.as_mut()?;
        settings.clone_from(&queued.settings);
        Some(cause.clone())
    }

    async fn dispatch_calls(self: Arc<Self>, mut receiver: mpsc::Receiver<QueuedCall>) {
        let (mut flights, mut lanes) = (JoinSet::new(), Vec::new());
        let (mut queue, mut received) = (VecDeque::new(), Vec::new());
        let mut gather_timer = pin!(sleep(Duration::ZERO));
        let (mut sent_at, mut expected_count) = (Instant::now(), 0);
        loop {
            let is_open = poll_fn(|context| {
                while let Poll::Ready(Some(lane)) = flights.poll_join_next(context) {
                    lanes.extend(lane);
                }
                while queue.len() < MAX_BATCH_CALLS {
                    match receiver.poll_recv_many(context, &mut received, MAX_BATCH_CALLS) {
                        Poll::Ready(1..) => queue.extend(received.drain(..)),
                        Poll::Ready(0) if queue.is_empty() && flights.is_empty() => {
                            return Poll::Ready(false);
                        }
                        _ => break,
                    }
                }
                if queue.is_empty() || flights.len() >= MAX_BATCHES_IN_FLIGHT {
                    return Poll::Pending;
                } else if queue.len()
                    >= if flights.is_empty() { expected_count } else { MAX_BATCH_CALLS }
                {
                    return Poll::Ready(true);
                } else if gather_timer.deadline() != sent_at + MAX_GATHER_TIME {
                    gather_timer.set(sleep_until(sent_at + MAX_GATHER_TIME));
                }
                gather_timer.as_mut().poll(context).map(|()| true)
            });
            let (true, Some(router)) = (is_open.await, self.router.upgrade()) else { return };
            sent_at = Instant::now();
            let calls = self.take_calls(&mut queue, sent_at);
            expected_count = if calls.len() >= MIN_LARGE_BATCH_CALLS { calls.len() } else { 0 };
            if !calls.is_empty() {
                let (lane, node) = (lanes.pop().unwrap_or_else(Lane::new), Arc::clone(&self));
                let flight = Batch::new(router, node, lane, calls).send_batch();
                flights.spawn(flight.with_current_subscriber());
            }
        }
    }

    /// The next batch. Calls that are cancelled, or can no longer be sent, get their outcome here.
    fn take_calls(&self, queue: &mut VecDeque<QueuedCall>, now: Instant) -> Vec<QueuedCall> {
        let (mut calls, mut member_count) =
            (Vec::with_capacity(queue.len().min(MAX_BATCH_CALLS)), 0);
        while calls.len() < MAX_BATCH_CALLS
            && member_count < MAX_BATCH_MEMBERS
            && let Some(queued) = queue.pop_front()
        {
            if queued.is_cancelled() {
                queued.finish_call(CallOutcome::Cancelled);
            } else if let Some(cause) = self.find_outage(&queued) {
                queued.fail_call(cause);
            } else if now > queued.get_send_deadline() {
                queued.fail_call(ConnectionError::from_outage(
                    "calls are arriving faster than Redis answers them",
                ));
            } else {
                member_count += queued.call.members.len();
                calls.push(queued);
            }
        }
        calls
    }

    /// Sends every call to the fallback until a probe like the `failed` calls succeeds.
    pub fn start_outage(
        self: &Arc<Self>,
        router: &Router,
        cause: &ConnectionError,
        failed: &[QueuedCall],
    ) {
        let (cause, settings) = (cause.clone(), Arc::clone(&failed[0].settings));
        let mut outage = lock_mutex(&self.outage);
        let was_down = outage.replace(Outage { cause: cause.clone(), settings }).is_some();
        self.is_down.store(true, Relaxed);
        drop(outage);
        if !was_down {
            router.health.log_outage(self.address.as_ref(), &cause);
            let members = failed.iter().flat_map(|queued| &queued.call.members);
            let kinds = members.map(|member| member.policy.kind);
            let checks =
                Call::create_checks(kinds, &failed[0].settings.service_prefix, failed[0].slot);
            spawn_task(Self::probe_node(Arc::downgrade(self), checks, failed[0].slot));
        }
    }

    pub fn end_outage(&self, router: &Router) {
        let mut outage = lock_mutex(&self.outage);
        self.is_down.store(false, Relaxed);
        if outage.take().is_some() {
            drop(outage);
            router.health.log_recovery(self.address.as_ref());
        }
    }

    /// A probe is a real batch under the real timeout, since anything less would end a partial outage.
    async fn probe_node(node: Weak<Self>, checks: Vec<Call>, slot: Option<u16>) -> Option<()> {
        let mut lane = Lane::new();
        loop {
            sleep(PROBE_INTERVAL).await;
            let node = node.upgrade()?;
            let router = node.router.upgrade()?;
            let settings = Arc::clone(&lock_mutex(&node.outage).as_ref()?.settings);
            if router.is_cluster() {
                let _unreachable = router.refresh_slots(settings.timeout).await;
            }
            let create_call = |check: &Call| {
                let (mut queued, _) = QueuedCall::new(check.clone(), Arc::clone(&settings));
                queued.slot = slot;
                queued
            };
            let calls = checks.iter().map(create_call).collect();
            lane = Batch::new(router, node, lane, calls).send_batch().await;
        }
    }
}
