//! A call on its way to a node, and its outcome.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::Instant;

use super::error::ConnectionError;
use super::script::{Call, Operation, Reply};
use super::server::Fallback;

/// How many timeouts after it was made a call may still be sent, and has its outcome.
const TIMEOUTS_UNTIL_SENT: u32 = 4;
const TIMEOUTS_UNTIL_FINISHED: u32 = 6;

/// A server's settings for its calls.
#[derive(Clone)]
pub struct CallSettings {
    pub timeout: Duration,
    pub service_prefix: String,
    pub fallback: Fallback,
}

pub enum CallOutcome {
    Replied(Reply),
    /// The server is a cluster, and the call's keys are in several slots.
    NeedsSplit,
    /// It was not sent.
    Cancelled,
    /// It may have been applied, or not.
    Failed(ConnectionError),
}

/// How a call is sent to a cluster's node.
#[derive(Clone, Copy, PartialEq)]
pub enum Delivery {
    Batched,
    /// To a slot that is migrating, which takes several keys only if all are on one node. So the call goes
    /// without a record of its reply, and is never sent twice.
    Alone,
    /// The same, to the node that is importing the slot.
    Asking,
}

pub struct QueuedCall {
    pub call: Call,
    pub settings: Arc<CallSettings>,
    pub slot: Option<u16>,
    pub delivery: Delivery,
    /// Set by a caller that has given up, but still reads the outcome to refund it.
    pub cancellation: Option<Arc<AtomicBool>>,
    /// The caller's runtime may have paused tokio's clock.
    made_at: std::time::Instant,
    sender: oneshot::Sender<CallOutcome>,
}

pub struct OutcomeReceiver(oneshot::Receiver<CallOutcome>);

impl OutcomeReceiver {
    pub async fn wait_for_outcome(self) -> CallOutcome {
        self.0.await.unwrap_or_else(|_| {
            CallOutcome::Failed(ConnectionError::from_outage(
                "the connection to Redis has been dropped",
            ))
        })
    }
}

impl QueuedCall {
    pub fn new(call: Call, settings: Arc<CallSettings>) -> (Self, OutcomeReceiver) {
        let ((sender, receiver), made_at) = (oneshot::channel(), std::time::Instant::now());
        let delivery = Delivery::Batched;
        (
            Self { call, settings, slot: None, delivery, cancellation: None, made_at, sender },
            OutcomeReceiver(receiver),
        )
    }

    pub fn with_delivery(self, delivery: Delivery) -> Self {
        Self { delivery, ..self }
    }

    /// A settlement or a pause is sent whether or not anyone waits for it.
    pub fn is_cancelled(&self) -> bool {
        self.call.operation == Operation::Reserve
            && (self.sender.is_closed()
                || self.cancellation.as_ref().is_some_and(|flag| flag.load(Relaxed)))
    }

    pub fn get_send_deadline(&self) -> Instant {
        Instant::from_std(self.made_at) + TIMEOUTS_UNTIL_SENT * self.settings.timeout
    }

    pub fn get_deadline(&self) -> Instant {
        Instant::from_std(self.made_at) + TIMEOUTS_UNTIL_FINISHED * self.settings.timeout
    }

    pub fn finish_call(self, outcome: CallOutcome) {
        let _nobody_waits = self.sender.send(outcome);
    }

    pub fn fail_call(self, cause: ConnectionError) {
        self.finish_call(CallOutcome::Failed(cause));
    }
}
