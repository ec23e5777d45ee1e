"""The limits, each read from the constant that enforces it."""

from scripts.manual.markdown import joined, size, table
from strongroom_attestation import schemas
from strongroom_attestation.dcap import collateral_files, quote, quote_files
from strongroom_attestation.policy import grants, text
from strongroom_attestation.receipt import documents
from strongroom_host.broker.api.connect import call, messages, places, reply, server
from strongroom_host.broker.core import paging
from strongroom_host.broker.core.catalog import (
    agents,
    datasets,
    destinations,
    identities,
    proposals,
    resumable_uploads,
    secrets,
)
from strongroom_host.broker.core.governance import grant_requests, owners, withdrawal
from strongroom_host.broker.core.policy import reveal_counts
from strongroom_host.broker.core.runs import calls, delegation, key_release, lineage, plans
from strongroom_host.broker.data import files, pseudonym_tables
from strongroom_host.broker.execution import gateway, queue
from strongroom_host.broker.settings import broker
from strongroom_host.gateway import outgoing, replies, scanning, tools, upstream
from strongroom_host.image import compiler, project, upload
from strongroom_host.image.project import MAX_SCHEMA_DEPTH
from strongroom_proto import limits, pseudonyms
from strongroom_wire import channel, pieces

RUNS = {
    "Task": f"{size(limits.MAX_TASK)}, nested {limits.MAX_TASK_DEPTH} deep",
    "Result": f"{size(channel.MAX_RESULT)}. A grant's default is {size(grants.DEFAULT_MAX_RESULT)}",
    "[Pieces](agents.md#streaming)": f"{size(pieces.MAX_PIECE)} each, and "
    f"{pieces.MAX_PIECES:,} in a run. "
    "They count as part of the result",
    "Diagnostics": f"The last {size(channel.MAX_DIAGNOSTICS)}",
    "Inputs to a run": f"{limits.MAX_INPUTS}. Counting the datasets that they were made from, "
    "and those of related runs, "
    f"{lineage.MAX_BINDING_DATASETS}",
    "Outputs of a run": f"{limits.MAX_OUTPUTS}, with {limits.MAX_OUTPUT_FILES:,} files, and "
    "`output_bytes` in all",
    "Agents calling agents": f"{delegation.MAX_DEPTH} levels deep, and "
    f"{delegation.MAX_CHILDREN} calls in all for one top-level run",
    "An agent's declared task schema": f"{MAX_SCHEMA_DEPTH} levels",
    "Idempotency key": size(plans.MAX_IDEMPOTENCY_KEY),
    "Unfinished runs on a broker": "`max_runs`, [shared fairly](broker.md#the-queue)",
    "Sessions": "`sessions_per_caller`, each for at most `attestation_seconds`",
    "A warm pool": f"{broker.MAX_POOL:,}",
    "Wait for any worker to attach": f"{queue.NO_WORKER_SECONDS} s. If the workers are "
    "busy, a run waits until its deadline",
}
CALLS = {
    "A call": f"{size(channel.MAX_CALL)}, with {size(outgoing.MAX_HEAD)} of headers. A tool's "
    f"arguments: {outgoing.MAX_ARGUMENTS}, in {size(limits.MAX_TASK)}",
    "A reply": f"{size(replies.MAX_REPLY)}, or from a tool {size(tools.MAX_REPLY)}. "
    f"{upstream._TIMEOUT.connect} s to connect, and {upstream._TIMEOUT.sock_read} s of silence",
    "A run's calls": f"{gateway.MAX_CALLS:,}, of which {calls.MAX_REFUSALS} may be refused; "
    f"{gateway.MAX_AT_ONCE} at once; {size(gateway.MAX_TRANSCRIPT)} of requests and replies",
    "Policy decisions on a run's calls": f"{calls.MAX_DECISIONS:,}. A call needs at least two for "
    "each dataset that binds the run, and again for each run above it",
    "A run's MCP messages that call no tool": f"{calls.MAX_HANDLED}, and "
    f"{calls.HANDLED_PER_CALL} more for each permitted call",
    "An MCP server's tools": f"{tools.MAX_TOOLS}",
}
STORED = {
    "An agent with its wheels": f"{size(limits.MAX_AGENT)} and {limits.MAX_UPLOADED_FILES:,} "
    f"files, of which {size(upload.MAX_CODE)} of code and locks, {size(project.MAX_PYPROJECT)} of "
    f"`pyproject.toml` and {size(project.MAX_ENV)} of `env`",
    "An agent's wheels, unpacked": f"{limits.MAX_INSTALLED_FILES:,} files",
    "A wheel, unpacked": f"{size(compiler.MAX_UNPACKED)} and {compiler.MAX_FILES:,} files, each "
    f"at most {size(compiler.MAX_FILE)}",
    "A version of a dataset": f"{size(limits.MAX_DATASET)}, and {limits.MAX_FILES:,} files and "
    f"appends to files, in {limits.MAX_SEGMENTS:,} segments",
    "Parts in one message of an upload": f"{limits.MAX_PARTS:,}",
    "Paths and keys of the files of a run's inputs": size(files.MAX_DESCRIBED),
    "Replaced by appends": f"{limits.MAX_REPLACING:,} paths in one append, and "
    f"{limits.MAX_REPLACED:,} segments since the last whole upload",
    "Withdrawals from one dataset": f"{withdrawal.MAX_WITHDRAWALS:,}",
    "A path in an agent or a dataset": f"{size(limits.MAX_PATH)} of UTF-8, without backslashes or "
    "control characters",
    "Pseudonyms": f"{pseudonyms.MAX_COLUMNS} columns, and values of {pseudonyms.MAX_VALUE:,} "
    f"characters. {pseudonym_tables.MAX_TOKENS:,} tokens and {size(pseudonym_tables.MAX_VALUES)} "
    f"revealed in a result. One caller's reveal budgets track "
    f"{reveal_counts.MAX_REMEMBERED:,} distinct tokens at a time",
    "Stored by one identity": "`storage_bytes` under [`[quotas]`](datasets.md#quotas)",
    "Made by one identity": f"{datasets.MAX_DATASETS:,} datasets, {agents.MAX_VERSIONS:,} versions "
    f"of agents and {secrets.MAX_SECRETS:,} secrets, with {secrets.MAX_NAMES:,} names of secrets "
    "in all",
    "Certificates of one identity": f"{identities.MAX_CERTIFICATES:,}. Beyond that, a new "
    "certificate replaces the one that would expire first",
    "Destinations": f"{destinations.MAX_DESTINATIONS:,}",
    "Unfinished large uploads": "One for each identity and dataset. It is deleted after "
    f"{resumable_uploads.LIFE.days} idle days",
    "Names": f"`{limits._NAME.pattern}`",
    "Secret": size(limits.MAX_SECRET),
}
POLICY = {
    "Policy": f"{size(limits.MAX_POLICY)}, and {text.MAX_IN_ALL:,} statements and operators. "
    "A grant uses about ten",
    "A statement": f"{text.MAX_OPERATORS} operators, nested {text.MAX_NESTING} deep. Far larger "
    "statements would overflow the stack of Cedar's parser",
    "JSON Schema": size(schemas.MAX_SCHEMA),
    "A pattern": f"{scanning.MAX_PATTERN:,} characters, and {scanning.MAX_PROGRAM:,} instructions "
    "of RE2",
    "A request for a grant": f"{limits.MAX_INPUTS} datasets, and "
    f"{size(grant_requests.MAX_CEDAR)} of Cedar for each",
    "An author's grant requests": f"{grant_requests.MAX_OPEN} open, counting each dataset of a "
    "request separately. The same number of closed requests is kept",
    "An owner's open proposals for one dataset": f"{proposals.MAX_OPEN}, each for "
    f"{proposals.LIFE.days} days",
    "Owners of a dataset": f"{owners.MAX_OWNERS}",
}
EVIDENCE = {
    "Quote": f"{size(quote.MAX_QUOTE)}, in a file of {size(quote_files.MAX_FILE)}",
    "Collateral": f"{collateral_files.MAX_FILES} files of {size(collateral_files.MAX_FILE)}, with "
    f"{4 * collateral_files.MAX_FILES:,} pieces and {collateral_files.MAX_CERTIFICATES} issuers' "
    "certificates. An import is one gRPC request",
    "Unanswered challenges": f"{key_release.MAX_OPEN} for each identity",
    "Receipt": f"{size(documents.MAX_RECEIPT)}, and {size(documents.MAX_DISCLOSURE)} for what is "
    "disclosed with it",
    "gRPC request": size(limits.MAX_REQUEST),
    "HTTP request": f"As for gRPC, in a body of {size(messages.MAX_BODY)} before and "
    f"after gzip. {call.PATIENCE_SECONDS} s to send it, or each message of a stream",
    "HTTP connections": f"{places.MAX_CONNECTIONS} to a broker. {server.HANDSHAKE_SECONDS} s for "
    f"the handshake, {server.IDLE_SECONDS} s idle, and {reply.STALLED_SECONDS} s without reading",
    "Page of a list": f"{paging.MAX_PAGE} items",
}


def reference() -> str:
    groups = {
        "Runs": RUNS,
        "Outside calls": CALLS,
        "What is stored": STORED,
        "Policy and review": POLICY,
        "Evidence and the API": EVIDENCE,
    }
    return joined(table((name, "Limit"), rows.items()) for name, rows in groups.items())
