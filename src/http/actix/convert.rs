//! Between the types of `http` 1 and those of 0.2, which actix-web uses.

use std::sync::LazyLock;

use ::http::{Extensions, HeaderMap, HeaderName, HeaderValue, Method, Response, Uri};
use actix_web::dev::ServiceRequest;
use actix_web::http::header;
use actix_web::{HttpMessage, HttpResponse};
use bytes::Bytes;

use crate::http::engine::inputs::Inputs;
use crate::http::response::fields::{FieldName, FieldSink};
use crate::http::{Attributes, RequestHead};

pub type CopyExtension = fn(&ServiceRequest, &mut Extensions);

pub fn copy_extension<T: Clone + Send + Sync + 'static>(
    request: &ServiceRequest,
    extensions: &mut Extensions,
) {
    if let Some(value) = request.extensions().get::<T>() {
        extensions.insert(value.clone());
    }
}

pub struct ConvertedHead {
    method: Method,
    /// `None` if the rules read none of it.
    parts: Option<Box<HeadParts>>,
}

#[derive(Default)]
struct HeadParts {
    uri: Uri,
    headers: HeaderMap,
    extensions: Extensions,
}

impl HeadParts {
    fn append_header(&mut self, name: HeaderName, value: &header::HeaderValue) -> Option<()> {
        self.headers
            .try_append(name, HeaderValue::from_bytes(value.as_bytes()).ok()?)
            .ok()
            .map(drop)
    }
}

impl ConvertedHead {
    #[inline]
    fn new(request: &ServiceRequest, parts: Option<Box<HeadParts>>) -> Option<Self> {
        Some(Self { method: request.method().as_str().parse().ok()?, parts })
    }

    /// Only what decisions read.
    #[inline]
    pub fn from_inputs(
        request: &ServiceRequest,
        inputs: &Inputs,
        extensions: &[CopyExtension],
    ) -> Option<Self> {
        if inputs.has_closure {
            return Self::from_request(request, extensions);
        }
        let mut parts = None::<Box<HeadParts>>;
        for name in &inputs.headers {
            for value in request.headers().get_all(name.as_str()) {
                parts.get_or_insert_default().append_header(name.clone(), value)?;
            }
        }
        if inputs.has_attributes {
            copy_extension::<Attributes>(request, &mut parts.get_or_insert_default().extensions);
        }
        Self::new(request, parts)
    }

    /// All that a closure may read.
    pub fn from_request(request: &ServiceRequest, extensions: &[CopyExtension]) -> Option<Self> {
        let uri = match request.uri().path_and_query() {
            Some(path) if request.uri().authority().is_none() => path.as_str().try_into().ok()?,
            _ => request.uri().to_string().try_into().ok()?,
        };
        let mut parts = Box::new(HeadParts { uri, ..HeadParts::default() });
        for (name, value) in request.headers() {
            parts.append_header(HeaderName::from_bytes(name.as_ref()).ok()?, value)?;
        }
        copy_extension::<Attributes>(request, &mut parts.extensions);
        extensions.iter().for_each(|copy| copy(request, &mut parts.extensions));
        Self::new(request, Some(parts))
    }

    #[inline]
    pub fn as_head<'a>(&'a self, request: &'a ServiceRequest) -> RequestHead<'a> {
        static NO_PARTS: LazyLock<HeadParts> = LazyLock::new(HeadParts::default);
        let HeadParts { uri, headers, extensions } =
            self.parts.as_deref().unwrap_or_else(|| &NO_PARTS);
        let peer = request.peer_addr().map(|peer| peer.ip());
        RequestHead {
            method: &self.method,
            uri,
            headers,
            extensions,
            peer,
            actix_uri: Some(request.uri()),
        }
    }
}

#[inline]
fn convert_value(value: &[u8]) -> header::HeaderValue {
    header::HeaderValue::from_bytes(value).expect("both versions accept the same bytes")
}

impl FieldSink for header::HeaderMap {
    #[inline]
    fn try_insert_field(&mut self, name: FieldName, value: &HeaderValue) -> bool {
        let is_vacant = self.is_empty() || !self.contains_key(name.to_actix_name());
        is_vacant
            .then(|| self.append(name.to_actix_name(), convert_value(value.as_bytes())))
            .is_some()
    }

    #[inline]
    fn append_field(&mut self, name: FieldName, value: String) {
        self.append(
            name.to_actix_name(),
            value.try_into().expect("both versions accept the same bytes"),
        );
    }

    fn replace_field(&mut self, name: FieldName, value: &[u8]) {
        self.insert(name.to_actix_name(), convert_value(value));
    }

    fn collect_lines(&self, name: FieldName) -> String {
        self.get_all(name.to_actix_name())
            .flat_map(|line| [line.to_str().unwrap_or_default(), "\n"])
            .collect()
    }
}

pub fn convert_refusal(refusal: Response<Bytes>) -> HttpResponse {
    let (head, body) = refusal.into_parts();
    let status = head.status.as_u16().try_into();
    let mut response = HttpResponse::with_body(
        status.unwrap_or(actix_web::http::StatusCode::TOO_MANY_REQUESTS),
        body,
    );
    for (name, value) in &head.headers {
        if let Ok(name) = header::HeaderName::from_bytes(name.as_ref()) {
            response.headers_mut().append(name, convert_value(value.as_bytes()));
        }
    }
    response.map_into_boxed_body()
}
