//! The Tokenize op.

use std::sync::Arc;

use feedline_op_kit::prelude::*;

use crate::field::find_text;
use crate::loading::{LoadedTokenizer, load};
use crate::whisper::{is_whisper, label_template};

define_op! {
    /// Tokenizes a string or UTF-8 bytes to int64 ids, exactly as Hugging Face's tokenizers does.
    ///
    /// The file's padding and truncation settings are ignored. Invalid UTF-8 is a bad sample. With
    /// Whisper's tokenizer, the result is the model's `labels`: with the language and task tokens,
    /// and without the start token.
    ///
    /// In Python: `ops.Tokenize("tokenizer.json", max_length=512)`
    Tokenize(
        /// The path of a `tokenizer.json`, or of its folder.
        #[schemars(extend("format" = "path"))]
        tokenizer: String,
    ) {
        /// Whether to add the tokenizer's special tokens, such as `[CLS]`.
        add_special_tokens: bool = true,
        /// A token to append to each text, such as `"<|endoftext|>"`.
        eos: Option<String> = None,
        /// The maximum number of tokens, including special ones. Truncated texts are counted as
        /// `texts_truncated` in the loader's statistics.
        max_length: Option<u32> = None,
        /// The field to transform in place (default: `text`, or the only string unless it looks
        /// like metadata such as an id; it is renamed `input_ids`, or `labels` for Whisper).
        field: Option<String> = None,
        /// For a multilingual Whisper, the code of the spoken language, such as `"en"`.
        language: Option<String> = None,
        /// For Whisper, `"transcribe"` (the default) or `"translate"`.
        task: Option<String> = None,
    }
}

struct Encoder {
    loaded: Arc<LoadedTokenizer>,
    field: usize,
    /// The special ids that surround the text. `None` stands for the text's own ids.
    template: Vec<Option<u32>>,
    /// The maximum number of tokens, not counting special ones.
    max_text_tokens: usize,
    pad_id: Option<u32>,
    /// The field's new name, unless `field=` was given.
    output: &'static str,
}

impl Tokenize {
    fn encoder(&self, field: usize) -> Result<Encoder> {
        let loaded = load(&self.tokenizer)?;
        let id_of = |token: &str| {
            let missing = || Error::Argument(format!("the tokenizer has no token {token:?}"));
            loaded.tokenizer.token_to_id(token).ok_or_else(missing)
        };
        let eos = self.eos.as_deref().map(id_of).transpose()?;
        let makes_labels = self.add_special_tokens && is_whisper(&loaded);
        ensure(makes_labels || (self.language.is_none() && self.task.is_none()), || {
            "language and task require Whisper's tokenizer, with add_special_tokens".into()
        })?;
        let mut template = if makes_labels {
            label_template(&loaded, self.language.as_deref(), self.task.as_deref())?
        } else if self.add_special_tokens {
            loaded.template.clone()
        } else {
            vec![None]
        };
        template.extend(eos.map(Some));
        let added = template.iter().flatten().count();
        let max = self.max_length.map_or(usize::MAX, |max| max as usize);
        ensure(max > added, || {
            format!("max_length must be above the {added} special tokens, not {max}")
        })?;
        let pad_id = loaded.pad_id.or(eos);
        let output = if makes_labels { "labels" } else { "input_ids" };
        Ok(Encoder { loaded, field, template, max_text_tokens: max - added, pad_id, output })
    }
}

impl Behaviour for Tokenize {
    fn output_version(&self) -> u32 {
        load(&self.tokenizer).map_or(0, |loaded| loaded.hash as u32).wrapping_add(Self::VERSION)
    }

    fn check(&self) -> Result<()> {
        self.encoder(0).map(drop)
    }

    fn bind(&self, schema: &mut Schema, _: OpPosition) -> Result<Binding> {
        let field = find_text(schema, self.field.as_deref())?;
        let encoder = self.encoder(field)?;
        let old = &schema.fields[field];
        let may_be_text = matches!(old.kind, Kind::Text | Kind::Bytes | Kind::Unknown);
        check_type(may_be_text, old, "a string", "")?;
        ensure(self.field.is_some() || schema.position(encoder.output).is_none(), || {
            format!("its result would replace {:?}; pass field={:?}", encoder.output, old.name)
        })?;
        let name = if self.field.is_some() { old.name.clone() } else { encoder.output.into() };
        schema.fields[field] = Field::ragged(name, Kind::Tokens, DType::I64, &[None]);
        Ok(Binding::Joint(Box::new(encoder)))
    }
}

impl JointKernel for Encoder {
    fn pad_id(&self) -> Option<(usize, u32)> {
        Some((self.field, self.pad_id?))
    }

    fn run(&self, fields: &mut dyn Fields, cx: &mut Context) -> Result<(), Fault> {
        let value = fields.take(self.field)?;
        let text = match &value {
            Value::Text(text) => text,
            Value::Bytes(bytes) => str::from_utf8(bytes).map_err(|error| {
                Fault::bad_data(format!(
                    "the text has invalid UTF-8 at byte {}",
                    error.valid_up_to()
                ))
            })?,
            _ => return Err(Fault::bad_data("it has no text")),
        };
        let mut ids = self.loaded.ids(text)?;
        if self.max_text_tokens < u32::MAX as usize {
            cx.meter.count("texts_truncated", (ids.len() > self.max_text_tokens).into());
            ids.truncate(self.max_text_tokens);
        }
        let parts =
            self.template.iter().map(|id| id.as_ref().map_or(&ids[..], std::slice::from_ref));
        let output =
            fields.claim(self.field, DType::I64, &[parts.clone().map(<[u32]>::len).sum()])?;
        for (to, &id) in output.as_chunks_mut().0.iter_mut().zip(parts.flatten()) {
            *to = i64::from(id).to_ne_bytes();
        }
        Ok(())
    }
}
