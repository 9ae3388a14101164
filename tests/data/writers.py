"""The sample's objects, written out as each tool's docs describe."""

import json

from tests.data.samples import CLASSES, OBJECTS, SIZE, make_picture

WIDTH, HEIGHT = SIZE


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_images(directory, ids=(1, 2, 3), name='{}.png'):
    directory.mkdir(parents=True, exist_ok=True)
    for image_id in ids:
        make_picture(image_id).save(directory / name.format(image_id))


def objects(image_id):
    return [(label - 1, *box) for image, label, box in OBJECTS if image == image_id]


def format_yolo_row(label, x, y, w, h):
    return f'{label} {(x + w / 2) / WIDTH} {(y + h / 2) / HEIGHT} {w / WIDTH} {h / HEIGHT}'


def format_polygon_row(label, x, y, w, h):
    points = [(x, y + h / 2), (x + w / 2, y), (x + w, y + h / 3), (x + w / 2, y + h)]
    return f'{label} ' + ' '.join(f'{u / WIDTH} {v / HEIGHT}' for u, v in points)


def write_yolo(directory, ids=(1, 2, 3), row=format_yolo_row, encode=str.encode):
    for image_id in ids:
        write_file(directory / f'{image_id}.txt', encode(''.join(f'{row(*entry)}\n' for entry in objects(image_id))))


def write_voc(directory, ids=(1, 2, 3), change=lambda text: text):
    for image_id in ids:
        boxes = ''.join(
            f'<object><name>{CLASSES[label]}</name><difficult>0</difficult><bndbox><xmin>{x}</xmin><ymin>{y}</ymin>'
            f'<xmax>{x + w}</xmax><ymax>{y + h}</ymax></bndbox></object>'
            for label, x, y, w, h in objects(image_id)
        )
        size = f'<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>'
        write_file(
            directory / f'{image_id}.xml', change(f'<annotation><filename>3.png</filename>{size}{boxes}</annotation>')
        )


def format_cvat_box(label, x, y, w, h):
    return f'<box label="{CLASSES[label]}" xtl="{x}" ytl="{y}" xbr="{x + w}" ybr="{y + h}"/>'


def write_cvat(path, shape=format_cvat_box, subset=lambda image_id: ''):
    labels = ''.join(f'<label><name>{name}</name></label>' for name in CLASSES)
    pictures = ''.join(
        f'<image name="{id}.png" {subset(id)} width="{WIDTH}" height="{HEIGHT}">'
        f'{"".join(shape(*entry) for entry in objects(id))}</image>'
        for id in (1, 2, 3)
    )
    return write_file(path, f'<annotations><meta><task><labels>{labels}</labels></task></meta>{pictures}</annotations>')


def write_labelme(directory, shapes=lambda x, y, w, h: [dict(shape_type='rectangle', points=[[x + w, y], [x, y + h]])]):
    for id in (1, 2, 3):
        entry = [dict(shape, label=CLASSES[label]) for label, *box in objects(id) for shape in shapes(*box)]
        write_file(
            directory / f'{id}.json',
            json.dumps(dict(shapes=entry, imagePath='..\\x.png', imageWidth=WIDTH, imageHeight=HEIGHT)),
        )


def format_studio_box(label, x, y, w, h, **more):
    value = dict(x=100 * x / WIDTH, y=100 * y / HEIGHT, width=100 * w / WIDTH, height=100 * h / HEIGHT, **more)
    size = dict(original_width=WIDTH, original_height=HEIGHT)
    return dict(type='rectanglelabels', value=dict(value, rectanglelabels=[CLASSES[label]]), **size)


def write_label_studio(
    path, address='/data/upload/3/0a1b2c3d-{}.png', box=format_studio_box, change=lambda tasks: None
):
    tasks = [
        dict(
            annotations=[dict(result=[box(*entry) for entry in objects(id)], updated_at='2024')],
            data=dict(image=address.format(id)),
        )
        for id in (1, 2, 3)
    ]
    change(tasks)
    return write_file(path, json.dumps(tasks))
