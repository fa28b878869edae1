//! TLS to PostgreSQL, with libpq's modes and settings.

use std::env;
use std::sync::Arc;

use feedline_core::{Error, Result};
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
};
use rustls_native_certs::load_native_certs;
use tokio_postgres::Config;
use tokio_postgres::config::SslMode;
use tokio_postgres_rustls::MakeRustlsConnect;

const SETTINGS: [&str; 4] = ["sslmode", "sslrootcert", "sslcert", "sslkey"];

/// Whether `pair`, of a URL's query, is read here.
pub fn is_setting(pair: &str) -> bool {
    pair.split_once('=').is_some_and(|(name, _)| SETTINGS.contains(&name))
}

#[derive(Debug)]
struct Verifier {
    algorithms: WebPkiSupportedAlgorithms,
    /// Without it, any certificate is accepted.
    chain: Option<Arc<WebPkiServerVerifier>>,
    /// A certificate that the user has named is trusted as it is, as self-signed ones must be.
    trusted: Vec<CertificateDer<'static>>,
    checks_name: bool,
}

pub fn configure(pairs: &[&str], config: &mut Config) -> Result<MakeRustlsConnect> {
    let unusable = |name: &str, error: &dyn std::fmt::Display| {
        Error::Argument(format!("{name} cannot be used: {error}"))
    };
    let setting = |name: &str| {
        let Some(given) = pairs.iter().find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
        else {
            return Ok(env::var(format!("PG{}", name.to_ascii_uppercase())).ok());
        };
        let decoded = percent_encoding::percent_decode_str(given).decode_utf8();
        decoded.map(|value| Some(value.into_owned())).map_err(|error| unusable(name, &error))
    };
    let mode = setting("sslmode")?;
    let root = setting("sslrootcert")?;
    let identity = setting("sslcert")?.zip(setting("sslkey")?);
    let read = |name: &str, path: &str| {
        feedline_sys::read_regular(path.as_ref()).map_err(|error| unusable(name, &error))
    };
    let certificates = |name: &str, path: &str| {
        CertificateDer::pem_slice_iter(&read(name, path)?)
            .collect::<Result<Vec<_>, _>>()
            .map_err(|error| unusable(name, &error))
    };
    let mode = mode.as_deref().unwrap_or("prefer");
    let modes = "it must be disable, prefer, require, verify-ca or verify-full";
    config.ssl_mode(match mode {
        "disable" => SslMode::Disable,
        "allow" | "prefer" => SslMode::Prefer,
        "require" | "verify-ca" | "verify-full" => SslMode::Require,
        _ => return Err(unusable("sslmode", &modes)),
    });
    let provider = Arc::new(feedline_store::network::crypto_provider());
    let mut verifier = Verifier {
        algorithms: provider.signature_verification_algorithms,
        chain: None,
        trusted: Vec::new(),
        checks_name: mode == "verify-full",
    };
    if mode.starts_with("verify") || mode == "require" && root.is_some() {
        let mut roots = RootCertStore::empty();
        match root.as_deref().filter(|&root| root != "system") {
            Some(path) => verifier.trusted = certificates("sslrootcert", path)?,
            None => _ = roots.add_parsable_certificates(load_native_certs().certs),
        }
        roots.add_parsable_certificates(verifier.trusted.clone());
        let chain =
            WebPkiServerVerifier::builder_with_provider(Arc::new(roots), provider.clone()).build();
        verifier.chain = Some(chain.map_err(|error| unusable("sslrootcert", &error))?);
    }
    let builder = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(|error| unusable("TLS", &error))?;
    let builder = builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
    let Some((certificate, key)) = identity else {
        return Ok(MakeRustlsConnect::new(builder.with_no_client_auth()));
    };
    let key = PrivateKeyDer::from_pem_slice(&read("sslkey", &key)?);
    let key = key.map_err(|error| unusable("sslkey", &error))?;
    let client = builder.with_client_auth_cert(certificates("sslcert", &certificate)?, key);
    client.map(MakeRustlsConnect::new).map_err(|error| unusable("sslkey", &error))
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let verified = match &self.chain {
            Some(_) if self.trusted.contains(certificate) => {
                rustls::client::verify_server_name(&certificate.try_into()?, name)
            }
            Some(chain) => {
                chain.verify_server_cert(certificate, intermediates, name, ocsp, now).map(drop)
            }
            None => Ok(()),
        };
        match verified {
            Err(rustls::Error::InvalidCertificate(
                CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. },
            )) if !self.checks_name => Ok(()),
            other => other,
        }
        .map(|()| ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signed, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
