"""PyPTO's exception classes, so that scripts which name them load."""

from __future__ import annotations

from ascendsim.configs.errors import InputError, SimError

# What we raise is caught by the two that PyPTO's front end raises.
PyptoError = SimError
FeError = InputError


class PyptoGeneralError(SimError): ...


class ParserError(SimError): ...


class PyptoRtError(SimError): ...


class PassError(SimError): ...


class VerifyError(SimError): ...


class InternalError(SimError): ...
