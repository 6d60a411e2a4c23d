//! The actix-web shell around a rule set. [`RateLimitMiddleware`] has an example.

use std::future::{Ready, ready};
use std::net::IpAddr;
use std::pin::Pin;
use std::rc::Rc;

use ::http::{Extensions, HeaderMap, HeaderName, HeaderValue, Method, Response, StatusCode, Uri};
use actix_web::body::EitherBody;
use actix_web::dev::{Service, ServiceRequest, ServiceResponse, Transform, forward_ready};
use actix_web::http::header;
use actix_web::{Error, HttpMessage, HttpResponse};
use bytes::Bytes;

use super::{ActualCost, Decision, RequestHead, RuleSet};
use crate::http::engine::rule_set::Progress;
use crate::http::response::fields::{FieldName, FieldSink};

type CopyExtension = fn(&ServiceRequest, &mut Extensions);

/// Limits the requests to an actix-web app. Build the [`RuleSet`] outside `HttpServer::new`, so that
/// all workers share it.
///
/// ```no_run
/// use actix_web::{App, HttpServer, web};
/// use atomic_limiter::http::{RuleSet, actix::RateLimitMiddleware};
///
/// # async fn serve() -> Result<(), Box<dyn std::error::Error>> {
/// let rules = RuleSet::from_config(toml::from_str("rule = [{ path = '/**', rate = '60/m', key = 'ip' }]")?)?;
/// let create_app = move || App::new().wrap(RateLimitMiddleware::new(rules.clone())).route("/", web::get().to(async || "hello"));
/// HttpServer::new(create_app).bind("127.0.0.1:3000")?.run().await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct RateLimitMiddleware {
    rules: RuleSet,
    extensions: Vec<CopyExtension>,
}

impl RateLimitMiddleware {
    /// A middleware that applies `rules`. [`RateLimitMiddleware`] has an example.
    pub fn new(rules: RuleSet) -> Self {
        Self { rules, extensions: Vec::new() }
    }

    /// Lets the rules' closures see the request extension of type `T`, such as a customer's plan.
    ///
    /// ```
    /// use atomic_limiter::http::{RuleSet, actix::RateLimitMiddleware};
    ///
    /// #[derive(Clone)]
    /// struct Customer(String);
    ///
    /// fn create_middleware(rules: RuleSet) -> RateLimitMiddleware {
    ///     RateLimitMiddleware::new(rules).with_extension::<Customer>()
    /// }
    /// ```
    #[must_use]
    pub fn with_extension<T: Clone + Send + Sync + 'static>(mut self) -> Self {
        self.extensions.push(|request, extensions| {
            _ = request.extensions().get::<T>().map(|value| extensions.insert(value.clone()))
        });
        self
    }
}

impl<S, B> Transform<S, ServiceRequest> for RateLimitMiddleware
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error> + 'static,
    B: 'static,
{
    type Response = ServiceResponse<EitherBody<B>>;
    type Error = Error;
    type Transform = RateLimitService<S>;
    type InitError = ();
    type Future = Ready<Result<RateLimitService<S>, ()>>;

    fn new_transform(&self, service: S) -> Self::Future {
        ready(Ok(RateLimitService { inner: Rc::new(service), middleware: Rc::new(self.clone()) }))
    }
}

/// The service that a [`RateLimitMiddleware`] makes. See there for an example.
#[derive(Debug)]
pub struct RateLimitService<S> {
    inner: Rc<S>,
    middleware: Rc<RateLimitMiddleware>,
}

/// A request's head in the types of `http` 1, since actix-web uses 0.2.
struct ConvertedHead {
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    extensions: Extensions,
    peer: Option<IpAddr>,
}

impl ConvertedHead {
    fn as_head(&self) -> RequestHead<'_> {
        let Self { method, uri, headers, extensions, peer } = self;
        RequestHead { method, uri, headers, extensions, peer: *peer }
    }
}

impl RateLimitMiddleware {
    /// Converts the headers in `names`, or all of them.
    fn convert_head(
        &self,
        request: &ServiceRequest,
        names: Option<&[HeaderName]>,
    ) -> Option<ConvertedHead> {
        let uri = match request.uri().path_and_query() {
            Some(path) if request.uri().authority().is_none() => path.as_str().try_into().ok()?,
            _ => request.uri().to_string().try_into().ok()?,
        };
        let (mut headers, mut extensions) = (HeaderMap::new(), Extensions::new());
        for (name, value) in request.headers() {
            let name = match names {
                None => Some(HeaderName::from_bytes(name.as_ref()).ok()?),
                Some(names) => names.iter().find(|read| read.as_str() == name.as_str()).cloned(),
            };
            if let Some(name) = name {
                headers.try_append(name, HeaderValue::from_bytes(value.as_bytes()).ok()?).ok()?;
            }
        }
        self.extensions.iter().for_each(|copy_extension| copy_extension(request, &mut extensions));
        let (method, peer) = (request.method().as_str().parse().ok()?, request.peer_addr());
        Some(ConvertedHead { method, uri, headers, extensions, peer: peer.map(|peer| peer.ip()) })
    }

    async fn decide_request(&self, request: &ServiceRequest) -> Option<Decision> {
        // One version of the rules chooses the headers and decides, even during a reload.
        let (progress, head) = self.rules.with_rules(|rules| {
            let head = self.convert_head(request, rules.read_headers.as_deref())?;
            Some((self.rules.start_decision_under(rules, &head.as_head()), head))
        })?;
        Some(match progress {
            Progress::Decided(decision) => decision,
            Progress::Deferred(outcome) => {
                self.rules.conclude_decision(outcome.await, &head.as_head())
            }
        })
    }
}

fn convert_value(value: &HeaderValue) -> header::HeaderValue {
    header::HeaderValue::from_bytes(value.as_bytes()).expect("both versions accept the same bytes")
}

impl FieldSink for header::HeaderMap {
    fn get_field(&self, name: FieldName) -> Option<&[u8]> {
        self.get(name.1).map(header::HeaderValue::as_bytes)
    }

    fn append_field(&mut self, name: FieldName, value: HeaderValue) {
        self.append(header::HeaderName::from_static(name.1), convert_value(&value));
    }

    fn replace_field(&mut self, name: FieldName, value: HeaderValue) {
        self.insert(header::HeaderName::from_static(name.1), convert_value(&value));
    }
}

fn convert_refusal(refusal: Response<Bytes>) -> HttpResponse {
    let (head, body) = refusal.into_parts();
    let status = head.status.as_u16().try_into();
    let mut response = HttpResponse::with_body(
        status.unwrap_or(actix_web::http::StatusCode::TOO_MANY_REQUESTS),
        body,
    );
    for (name, value) in &head.headers {
        if let Ok(name) = header::HeaderName::from_bytes(name.as_ref()) {
            response.headers_mut().append(name, convert_value(value));
        }
    }
    response.map_into_boxed_body()
}

impl<S, B> Service<ServiceRequest> for RateLimitService<S>
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error> + 'static,
    B: 'static,
{
    type Response = ServiceResponse<EitherBody<B>>;
    type Error = Error;
    type Future = Pin<Box<dyn Future<Output = Result<Self::Response, Error>>>>;

    forward_ready!(inner);

    fn call(&self, request: ServiceRequest) -> Self::Future {
        let (inner, middleware) = (Rc::clone(&self.inner), Rc::clone(&self.middleware));
        Box::pin(async move {
            let mut admission = match middleware.decide_request(&request).await {
                Some(Decision::Granted(admission)) => admission,
                Some(Decision::Refused(refusal)) => {
                    return Ok(request
                        .into_response(convert_refusal(*refusal))
                        .map_into_right_body());
                }
                None => {
                    let response = HttpResponse::BadRequest().finish();
                    return Ok(request.into_response(response).map_into_right_body());
                }
            };
            if let Some(status) = admission.get_status() {
                request.extensions_mut().insert(status);
            }
            // An error becomes a response further out, with this status.
            let result = inner.call(request).await;
            let status = result.as_ref().map_or_else(
                |error| error.as_response_error().status_code(),
                ServiceResponse::status,
            );
            let status = StatusCode::from_u16(status.as_u16()).unwrap_or_default();
            let get_cost =
                || result.as_ref().ok()?.response().extensions().get::<ActualCost>().copied();
            if let Some(settlement) = admission.start_settlement(status, get_cost) {
                settlement.await;
            }
            let mut response = result?;
            admission.write_fields(response.headers_mut());
            Ok(response.map_into_left_body())
        })
    }
}
