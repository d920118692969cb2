#!/usr/bin/env bash
# Writes the files in tests/data/documents again, from the sources in that folder.
# It needs Debian's libreoffice-writer, libreoffice-impress, pandoc and mblaze. The tests do not.
set -euo pipefail
cd "$(dirname "$0")/../tests/data/documents/sources"
profile=$(mktemp -d)
trap 'rm -rf "$profile"' EXIT

libreoffice() {
  soffice "-env:UserInstallation=file://$profile" --headless --convert-to "$2" --outdir .. "$1"
}

for format in odt docx rtf pdf epub; do libreoffice claim.fodt $format; done
for format in odp pptx pdf; do libreoffice talk.fodp $format; done
size='{"PixelWidth":{"type":"long","value":80},"PixelHeight":{"type":"long","value":60}}'
for format in png jpg tif webp bmp gif; do
  libreoffice talk.fodp "$format:impress_${format}_Export:$size"
done
for format in docx odt rtf epub html md; do
  pandoc --standalone --metadata title=Ferry notice.md --output ../notice.$format
done
mmime <order.txt >../order.eml
