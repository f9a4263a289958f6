"""An export in an S3 bucket.

Object Lock protects a version, not a key: anyone who may write can put a newer version or a delete marker
on top. So a key here means its oldest version, whatever lies above it.
"""

import base64
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import Any

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from llmflow.config.auditing import Export
from llmflow.exports.target import ExportError

_REMEDIES = {
    "AccessDenied": "Allow s3:PutObject, s3:PutObjectRetention, s3:GetObjectVersion and s3:ListBucketVersions.",
    "InvalidAccessKeyId": "Check access_key_file.",
    "InvalidRequest": "With a retention, the bucket needs Object Lock enabled.",
    "NoSuchBucket": "Create it, with Object Lock enabled.",
    "SignatureDoesNotMatch": "Check secret_key_file.",
}


class Bucket:
    def __init__(self, export: Export) -> None:
        assert export.bucket
        assert export.access_key_file
        assert export.secret_key_file
        self._export = export
        self._bucket = export.bucket
        # All is spelled out, so that boto3 takes neither credentials nor a proxy from its surroundings.
        options = Config(
            connect_timeout=5,
            read_timeout=30,
            retries={"mode": "standard", "total_max_attempts": 1},
            proxies={},
            defaults_mode="standard",  # type: ignore[arg-type]  # the stubs are wrong
            s3={"addressing_style": "path" if export.path_style else "virtual"},
            request_checksum_calculation="when_required",  # older MinIO and Ceph know only Content-MD5
            response_checksum_validation="when_required",
        )
        with self._reaching():
            self._client = boto3.Session().client(
                "s3",
                endpoint_url=export.endpoint,
                region_name=export.region,
                aws_access_key_id=export.access_key_file.value,
                aws_secret_access_key=export.secret_key_file.value,
                verify=str(export.ca_file) if export.ca_file else True,
                config=options,
            )

    def create(self, key: str, data: bytes) -> bool:
        lock: dict[str, Any] = {}
        if self._export.retention:
            until = datetime.now(UTC) + timedelta(seconds=self._export.retention)
            lock = {"ObjectLockMode": self._export.lock_mode, "ObjectLockRetainUntilDate": until}
        digest = base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()
        with self._reaching():
            if self._oldest_version(key):  # If-None-Match does not see through a delete marker
                return False
            try:
                self._client.put_object(
                    Bucket=self._bucket, Key=key, Body=data, ContentMD5=digest, IfNoneMatch="*", **lock
                )
            except ClientError as error:
                if error.response["Error"].get("Code") == "PreconditionFailed":
                    return False
                raise
        return True

    def get(self, key: str) -> bytes | None:
        with self._reaching():
            if version := self._oldest_version(key):
                return self._client.get_object(Bucket=self._bucket, Key=key, VersionId=version)["Body"].read()
        return None

    def keys(self, prefix: str) -> list[str]:
        with self._reaching():
            return list({key for key, _ in self._versions(prefix)})

    def _oldest_version(self, key: str) -> str | None:
        newest_first = [version for other, version in self._versions(key) if other == key]
        return newest_first[-1] if newest_first else None

    def _versions(self, prefix: str) -> Iterator[tuple[str, str]]:
        for page in self._client.get_paginator("list_object_versions").paginate(Bucket=self._bucket, Prefix=prefix):
            yield from ((one["Key"], one.get("VersionId") or "null") for one in page.get("Versions", ()))

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        place = f'bucket "{self._bucket}" at {self._export.endpoint}'
        try:
            yield
        except ClientError as error:
            code, message = (error.response.get("Error", {}).get(name, "") for name in ("Code", "Message"))
            remedy = _REMEDIES.get(str(code), "Look at the server's log.")
            raise ExportError(f"The {place} answered {code} ({message}). {remedy}") from None
        except (BotoCoreError, ValueError) as error:
            cause = type(error).__name__  # the message can quote a header
            raise ExportError(f"Cannot reach the {place} ({cause}). Check endpoint, path_style and ca_file.") from None
