//! What a template can express.

#[derive(Debug, Clone, Copy, Default)]
pub struct Abilities {
    pub string_content: bool,
    pub typed_content: bool,
    pub leading_system: bool,
    /// Whether a later system message is shown where it stands.
    pub later_system: bool,
    pub repeated_roles: bool,
    pub empty_reply: bool,
    /// Whether the first turn after the system's may be another's than the user's.
    pub starts_without_user: bool,
    /// Whether it takes reasoning only as a part of the content.
    pub typed_reasoning: bool,
    /// Whether it shows the reasoning of earlier turns.
    pub keeps_reasoning: bool,
    /// Whether it fails on a reply without a `reasoning_content`, be that empty.
    pub needs_reasoning: bool,
    /// Whether a turn has one place for what precedes a call, which it takes from `thinking`.
    pub has_thinking_field: bool,

    pub tools: ToolsShown,
    pub writes_calls: bool,
    pub shows_results: bool,
    pub parallel_calls: bool,
    pub user_after_tool: bool,
    /// Whether it shows a result whose call is not in the history.
    pub lone_result: bool,
    /// Whether the user may speak after a call that has no result.
    pub unanswered_call: bool,
    /// Whether it takes a call's arguments as JSON text, and not as an object.
    pub text_arguments: bool,
    /// Whether it writes calls only where the content is null.
    pub null_content: bool,
    /// Whether ids must be nine letters and digits, as Mistral's are.
    pub short_ids: bool,
    /// Firefunction's fails without a `functions` of its own.
    pub needs_functions: bool,
}

/// How the model gets to see the tools.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub enum ToolsShown {
    ByTemplate,
    /// The template shows the `tools` of the system message, which are JSON text.
    InSystemField,
    /// They are described in the system prompt.
    #[default]
    Described,
}
