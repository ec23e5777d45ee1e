"""TCB info and QE identity: what they say, once their signature is verified."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from functools import lru_cache
from typing import Any, NamedTuple

from strongroom_attestation.dcap import pki
from strongroom_attestation.dcap.errors import Check, require
from strongroom_attestation.dcap.quote import Report, TdReport


class TcbStatus(StrEnum):
    UP_TO_DATE = "UpToDate"
    SW_HARDENING = "SWHardeningNeeded"
    CONFIGURATION = "ConfigurationNeeded"
    CONFIGURATION_AND_SW_HARDENING = "ConfigurationAndSWHardeningNeeded"
    OUT_OF_DATE = "OutOfDate"
    OUT_OF_DATE_CONFIGURATION = "OutOfDateConfigurationNeeded"
    RELAUNCH = "TDRelaunchAdvised"
    RELAUNCH_CONFIGURATION = "TDRelaunchAdvisedConfigurationNeeded"
    REVOKED = "Revoked"


QE_IDS = {"sgx": "QE", "tdx": "TD_QE"}

_OF_A_PLATFORM = {status.value: status for status in TcbStatus if "Relaunch" not in status}
_OF_A_QE = {name: status for name, status in _OF_A_PLATFORM.items() if "Hardening" not in status}
_OF_A_MODULE = {name: status for name, status in _OF_A_QE.items() if "Configuration" not in status}
_VERSION_2_COMPONENTS = [f"sgxtcbcomp{number:02}svn" for number in range(1, 17)]


class Level(NamedTuple):
    svns: tuple[int, ...]
    status: TcbStatus
    advisories: tuple[str, ...]
    date: datetime


@dataclass(frozen=True)
class TdxModule:
    mrsigner: bytes
    attributes: bytes
    levels: tuple[Level, ...]

    def describes(self, report: TdReport) -> bool:
        """As in Intel's library, no attribute may be set, whatever the mask leaves out."""
        same = (report.mrsigner_seam, report.seam_attributes) == (self.mrsigner, self.attributes)
        return same and not any(report.seam_attributes)


@dataclass(frozen=True, eq=False)
class Document(pki.Signed):
    evaluation_number: int
    id: str
    levels: tuple[Level, ...]  # highest first


@dataclass(frozen=True, eq=False)
class TcbInfo(Document):
    fmspc: bytes
    pce_id: bytes
    modules: Mapping[str, TdxModule]

    def module(self, tee_tcb_svn: bytes) -> TdxModule | None:
        return self.modules.get(f"TDX_{tee_tcb_svn[1]:02X}" if tee_tcb_svn[1] else "")


@dataclass(frozen=True, eq=False)
class QeIdentity(Document):
    misc_select: int
    misc_select_mask: int
    attributes: int
    attributes_mask: int
    mrsigner: bytes
    product_id: int

    def describes(self, report: Report) -> bool:
        return (
            report.misc_select & self.misc_select_mask == self.misc_select
            and int.from_bytes(report.attributes) & self.attributes_mask == self.attributes
            and report.mrsigner == self.mrsigner
            and report.product_id == self.product_id
        )


@lru_cache(256)
def verified_tcb_info(text: str, signature: bytes, signer: pki.Certified) -> TcbInfo:
    with pki.reading(Check.TCB_INFO, "the TCB info"):
        pki.verify_raw_signature(signer.key, signature, text.encode())
        return parse_tcb_info(text)


@lru_cache(16)
def verified_qe_identity(text: str, signature: bytes, signer: pki.Certified) -> QeIdentity:
    with pki.reading(Check.QE_IDENTITY, "the QE identity"):
        pki.verify_raw_signature(signer.key, signature, text.encode())
        return parse_qe_identity(text)


def parse_tcb_info(text: str) -> TcbInfo:
    info = json.loads(text)
    version = info["version"]
    require(version in (2, 3), Check.TCB_INFO, "its version is not 2 or 3")
    require(info["tcbType"] == 0, Check.TCB_INFO, "its TCB type is unknown")
    tee = "SGX" if version == 2 else str(info["id"])

    def svns(tcb: dict[str, Any]) -> list[int]:
        if version == 2:
            return [*(tcb[name] for name in _VERSION_2_COMPONENTS), tcb["pcesvn"]]
        tdx = _components(tcb["tdxtcbcomponents"]) if tee == "TDX" else []
        return [*_components(tcb["sgxtcbcomponents"]), tcb["pcesvn"], *tdx]

    identities = info.get("tdxModuleIdentities", ())
    modules = {module["id"].upper(): _module(module) for module in identities}
    levels = (_level(level, svns(level["tcb"]), _OF_A_PLATFORM) for level in info["tcbLevels"])
    return TcbInfo(
        "TCB info",
        *_issue(info),
        id=tee,
        levels=_in_order(levels),
        fmspc=bytes.fromhex(info["fmspc"]),
        pce_id=bytes.fromhex(info["pceId"]),
        modules=modules | ({"": _module(info["tdxModule"])} if tee == "TDX" else {}),
    )


def parse_qe_identity(text: str) -> QeIdentity:
    identity = json.loads(text)
    require(identity["version"] == 2, Check.QE_IDENTITY, "its version is not 2")
    return QeIdentity(
        "QE identity",
        *_issue(identity),
        id=str(identity["id"]),
        levels=_svn_levels(identity["tcbLevels"], _OF_A_QE),
        misc_select=int.from_bytes(bytes.fromhex(identity["miscselect"]), "little"),
        misc_select_mask=int.from_bytes(bytes.fromhex(identity["miscselectMask"]), "little"),
        attributes=int(identity["attributes"], 16),
        attributes_mask=int(identity["attributesMask"], 16),
        mrsigner=bytes.fromhex(identity["mrsigner"]),
        product_id=identity["isvprodid"],
    )


def _module(module: dict[str, Any]) -> TdxModule:
    levels = _svn_levels(module.get("tcbLevels", ()), _OF_A_MODULE)
    return TdxModule(bytes.fromhex(module["mrsigner"]), bytes.fromhex(module["attributes"]), levels)


def _components(listed: list[dict[str, int]]) -> list[int]:
    if len(listed) != 16:
        raise ValueError("not 16 components")
    return [component["svn"] for component in listed]


def _issue(document: dict[str, Any]) -> tuple[datetime, datetime, int]:
    number = int(document["tcbEvaluationDataNumber"])
    return _time(document["issueDate"]), _time(document["nextUpdate"]), number


def _svn_levels(listed: Iterable[Any], statuses: Mapping[str, TcbStatus]) -> tuple[Level, ...]:
    return _in_order(_level(level, [level["tcb"]["isvsvn"]], statuses) for level in listed)


def _level(level: dict[str, Any], svns: list[int], statuses: Mapping[str, TcbStatus]) -> Level:
    advisories = tuple(map(str, level.get("advisoryIDs", ())))
    status = statuses[level["tcbStatus"]]
    return Level(tuple(map(int, svns)), status, advisories, _time(level["tcbDate"]))


def _in_order(levels: Iterable[Level]) -> tuple[Level, ...]:
    """They need not arrive so."""
    return tuple(sorted(levels, key=lambda level: level.svns, reverse=True))


def _time(text: str) -> datetime:
    time = datetime.fromisoformat(text)
    if time.tzinfo is None:
        raise ValueError("no time zone")
    return time
